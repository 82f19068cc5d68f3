"""Describes a pytree by names, blocks and a manifest, as docs/checkpoint-format.md specifies."""
