"""Blocks of parameters, with the algebra that they share."""
