"""Priors, outcome families, the subject integral and the two Pyro models. Tensors only."""
