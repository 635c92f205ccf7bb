"""Draw cohorts from a model."""
