"""Survival times."""
