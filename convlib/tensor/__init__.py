"""Lazy tensors: a shape, a dtype and an operation, able to produce any tile of themselves."""
