//! Pewter's Metal and Vulkan back end.
