"""The outcome families, a file each. `table` lists them."""
