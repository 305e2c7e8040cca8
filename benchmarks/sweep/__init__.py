"""Every architecture of mlx-lm and mlx-vlm, against upstream's tensors and against transformers' logits."""
