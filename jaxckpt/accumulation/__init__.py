"""Computes a batch's gradient in parts, so that only one part's activations are in memory.

There are three public forms: `accumulator` for a Python loop, `transform` for optax, and
`microbatch` for a compiled loop that calls the loss on each microbatch. The planner instead cuts
tiles of rows from the whole batch's program, with `rows`, `phases` and `tiles`.
"""
