"""Reads the compiler's own buffers from a compiled step: when each lives, and which line made it.

Start at `reading.read_buffers`.
"""
