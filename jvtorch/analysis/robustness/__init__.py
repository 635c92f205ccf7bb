"""Refit under each rival explanation of a variability effect."""
