"""In: a `StepSpec` and a `StepPlan`. Out: the compiled step. Nothing here decides anything."""
