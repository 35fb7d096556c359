//! Folders that mlx-lm and mlx-vlm wrote (see `tools/oracle_mlx.py`).
