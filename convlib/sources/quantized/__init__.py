"""Recognising weights that are already quantized, from their names, shapes and types."""
