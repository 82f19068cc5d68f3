"""In: a pytree. Out: the names, blocks and manifest that describe it, as the format doc does."""
