"""Rewrites a float32 program to run its matmuls, and what lies between them, in 16 bits.

`casting` does the rewrite, by the `rules` for each operation. `angles` and `softmax` find the
values that need more care, and `scopes` keeps each operation in the layer that it was written in.
"""
