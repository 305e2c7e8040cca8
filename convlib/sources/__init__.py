"""Folders, Hub repositories, adapters and quantized checkpoints, each read into a Model."""
