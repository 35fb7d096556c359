//! Finds a model on disk or downloads it for Pewter.
