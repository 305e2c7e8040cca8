"""Tiny checkpoints of every architecture, through convlib and through llama.cpp's converter and llama-quantize."""
