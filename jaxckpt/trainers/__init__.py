"""Puts the steps of other libraries' trainers under `jaxckpt.jit`."""
