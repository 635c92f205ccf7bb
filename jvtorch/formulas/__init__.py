"""A model's arguments and formulas, and the designs that they give."""
