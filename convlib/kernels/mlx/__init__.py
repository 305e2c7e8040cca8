"""MLX's encodings. Kernels take flat arrays, and work on 16 groups at a time."""
