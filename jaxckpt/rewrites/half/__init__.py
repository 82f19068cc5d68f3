"""In: a float32 `Program`. Out: one with its products, and what lies between, in 16 bits."""
