"""In: a `Store`. Out: the steps that it holds, checked, committed and rotated."""
