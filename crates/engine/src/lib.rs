//! Loads models and generates text for Pewter.
