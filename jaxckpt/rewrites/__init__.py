"""In: a `Program`. Out: another with the same arguments and results, which needs less memory."""
