"""Runs convolutions, pooling, upsampling and stencils in tiles that overlap, across many layers.

`network` follows a spatial axis through the loss, `sweeps` parts that work into passes over the
tiles and finds each value's halo, and `loops` runs one pass and its gradient. `series` joins the
passes of many normalisations, so that `series_loop` runs them all on one copy of the layers.
`periods` lets tiles read across periodic borders, which then need no pass of their own.
"""
