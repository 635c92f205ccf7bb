"""Mode, SVI, HMC and their diagnostics. Sees a target density, never a formula."""
