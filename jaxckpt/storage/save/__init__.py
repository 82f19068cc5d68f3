"""In: a state on its devices. Out: a committed step, written from a copy on the host."""
