//! Decodes and resizes pictures.
