"""A fit beside other models and simpler methods."""
