"""In: a loss, a model and a budget. Out: the fastest `StepPlan` that fits, its step and report."""
