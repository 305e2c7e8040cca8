"""ggml's codebook types, IQ1 to IQ3. A point of 4 or 8 values is stored as the index of an entry in a fixed grid.

One search serves all seven types. It is not ggml's, and docs/codebooks.md describes it. Each lane holds one row.
"""
