"""Describes a pytree by names, blocks and a manifest. See docs/reference/checkpoint-format.md."""
