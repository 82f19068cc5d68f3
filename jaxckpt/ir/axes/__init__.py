"""Finds how each value of a program depends on one axis of its inputs, and runs it in tiles.

`states` has the possible answers, `links` and `rules` say what one operation does to the axis,
`analysis` follows it through a whole program, and `tiles` runs that program on a part of the axis.
"""
