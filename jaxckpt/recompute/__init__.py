"""In: a `Program` and a strategy. Out: a `Recipe`, and the program run with its checkpoints."""
