"""The marker's distributions, its residual correlation, and the reduction of a subject's visits."""
