"""The `mlx` target."""
