"""Integrate each subject's effects out."""
