"""Speed and memory, with their targets. `scripts/benchmark` runs them."""
