"""Wraps optax optimizers to keep their moments in 8 or 4 bits, or to take scaled gradients.

`compression` and `scaling` are the two wrappers. `quantization` and `packing` are the 8-bit and the
4-bit codec, and `moments` decides how far each moment may be rounded.
"""
