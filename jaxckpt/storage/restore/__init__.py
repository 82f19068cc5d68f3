"""In: a step, and perhaps a target. Out: the state, verified and on its devices."""
