"""Numba loops: arrays in, arrays out, no I/O. Importing one costs half a second, so callers import late."""
