"""Files and frames to a cohort of tensors."""
