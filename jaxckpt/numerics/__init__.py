"""In: an optax optimizer. Out: one with 8-bit moments, or one that takes scaled gradients."""
