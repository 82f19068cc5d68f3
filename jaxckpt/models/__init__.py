"""Lets the rest of the package treat linen, NNX, Equinox and plain pytree models alike.

`partition` splits a model into arrays and a static `Layout`, `calls` traces a call on modules to a
program, `marks` records which module each operation came from, and `adapters` puts a function
transform on a module.
"""
