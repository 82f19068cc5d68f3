"""Decides which activations to recompute, and runs a program with those checkpoints.

A strategy turns a traced `Program` into a remat schedule, from its `layers` or with the `solver`,
and `rebuild` runs the program under it. The public `remat`, `explain` and `tiled` live here.
"""
