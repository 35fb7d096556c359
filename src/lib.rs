//! Pewter.
