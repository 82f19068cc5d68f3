"""In: a `Program` and a strategy. Out: a remat schedule, and the program run under it."""
