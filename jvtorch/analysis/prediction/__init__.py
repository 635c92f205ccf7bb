"""Risks and forecasts, and how good they are."""
