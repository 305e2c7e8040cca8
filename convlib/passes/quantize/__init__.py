"""Choosing an encoding for each weight, for MLX and for ggml."""
