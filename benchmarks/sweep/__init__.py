"""Every architecture of mlx-lm and mlx-vlm, converted by convlib and by upstream: `python -m benchmarks.sweep`."""
