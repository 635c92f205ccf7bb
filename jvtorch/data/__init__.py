"""Files and formulas to a cohort of tensors."""
