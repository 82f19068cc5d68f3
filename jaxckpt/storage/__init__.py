"""In: a state and a step number. Out: a checkpoint in Orbax's format that is safe to rely on.

`stores` and `steps`, and what they import, need neither JAX nor Orbax, so that listing and
verifying steps starts at once.
"""
