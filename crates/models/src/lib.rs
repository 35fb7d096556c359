//! Pewter's model architectures.
