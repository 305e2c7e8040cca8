"""ggml's block encoders. Each reads as the arithmetic of one block, and runs on the blocks of 16 rows at once.

With one row in each vector lane, every sum keeps ggml's order, so the bytes are those of its x86-64 build.
"""
