//! Pewter's CPU back end.
