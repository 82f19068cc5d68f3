"""Describes the hardware that a step is planned for, whether or not it is attached.

`placement` finds the devices from the user's arrays or from a target's name, `rates` says how fast
they are, and `free_memory` and `host_pool` say how much memory they can give.
"""
