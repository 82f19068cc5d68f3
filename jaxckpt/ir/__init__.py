"""Represents a traced function as a flat `Program`, and runs, analyses and edits such programs.

Only this folder knows the names and parameters of JAX's primitives, and how JAX versions differ.
Other folders ask `node.is_a(Op.MATMUL)` or a function in `params`.
"""
