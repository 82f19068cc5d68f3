"""Runs the parts of a program that are far larger inside than at their ends a tile at a time.

`regions` finds them, `sites` lists them with their `methods`, and `loops`, `blocks` and `fused` run
those: along one axis, along attention's two, or on a fused kernel.
"""
