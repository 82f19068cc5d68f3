"""Rewrites a traced `Program` into one with the same arguments and results that needs less memory.

`half` runs it in half precision, `tiling` runs its largest tensors a tile at a time, and `widening`
delays its casts to float32. `step` rewrites a whole training step, after differentiation.
"""
