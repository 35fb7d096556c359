//! Pewter's tokenizers and chat templates.
