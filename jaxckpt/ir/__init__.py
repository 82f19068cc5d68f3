"""In: a function of arrays. Out: a flat `Program`, and the means to run and analyse one.

Only this folder knows how JAX spells a primitive or its parameters, and how its lines differ.
"""
