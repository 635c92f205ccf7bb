"""Find data that cannot be right, or that look wrong."""
