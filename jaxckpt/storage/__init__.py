"""Saves and restores checkpoints in Orbax's format, so that no crash or flipped bit spoils a run.

`checkpointer` is the entry point. `format` describes a step, `arrays` moves its data, `save` and
`restore` do those jobs, `steps` manages a folder of steps, `stores` hides whether that is on a disk
or in a bucket, `foreign` reads the steps of Orbax and Flax, and `weights` imports and exports
safetensors.

`stores` and `steps`, and what they import, need neither JAX nor Orbax, so that listing and
verifying steps starts at once.
"""
