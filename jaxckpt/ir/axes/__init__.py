"""In: a `Program`, and an axis of some inputs. Out: how each value depends on it, and its tiles."""
