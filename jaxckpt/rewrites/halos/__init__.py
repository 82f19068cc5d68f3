"""Runs convolutions, pooling, upsampling and stencils in tiles that overlap, across many layers.

`network` follows a spatial axis through the loss, `sweeps` parts that work into passes over the
tiles and finds each value's halo, and `loops` runs one pass and its gradient.
"""
