"""Estimates the memory and time of a program's forward and backward pass, without compiling it.

`chain` cuts a `Program` into stages. `differentiation` traces each stage's backward pass, and
`operations` and `kernels` simulate how XLA would fuse and run it. `estimates` adds up the stages
under any remat schedule.
"""
