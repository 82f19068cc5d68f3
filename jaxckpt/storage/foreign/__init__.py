"""Reads the checkpoints that Orbax or Flax wrote, and presents them like jaxckpt's own steps."""
