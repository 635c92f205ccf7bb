"""What follows from a fit: subject effects, prediction, contrasts, checks, comparators and simulation."""
