"""Reads and writes the arrays of a step through TensorStore, a block at a time."""
