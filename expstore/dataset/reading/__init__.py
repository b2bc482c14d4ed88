"""Reading the selected steps from shards, as blocks and as NumPy arrays."""
