"""What the planner is given, and what it gives back.

Its input is a `Step` with its `Gradient`s. Its output is a `Plan` for each gradient: a list of
`Decision`s. A `Runner` computes a gradient as its plan says. Nothing in this folder searches.
"""
