"""Saves a step: copies the state to the host, and writes and commits it from that copy."""
