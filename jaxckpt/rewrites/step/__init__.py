"""Rewrites the trace of a whole step, both passes and the update, so that it needs less memory.

`marks` finds the parts of the step in its trace. `layers` and `passes` run the update inside the
backward pass, and `host` offloads residuals and optimizer state.
"""
