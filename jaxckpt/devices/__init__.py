"""In: the user's arrays, or a target's name. Out: a `Placement`, its rates and its free memory."""
