"""Which effects a subject has, and their population."""
