"""Functions from Model to Model: decoding, tying, merging and quantizing. Each is lazy, and serves every target."""
