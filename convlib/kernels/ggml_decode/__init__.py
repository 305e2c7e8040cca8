"""Decoding ggml's blocks to the very values that ggml gives."""
