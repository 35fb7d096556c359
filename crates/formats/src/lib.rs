//! Pewter's readers of GGUF, safetensors and model configs.
