"""Restores a step: checks it, matches it against the caller's target, and puts it on devices."""
