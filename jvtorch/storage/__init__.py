"""Saved fits and checkpoints."""
