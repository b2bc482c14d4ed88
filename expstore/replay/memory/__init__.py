"""Where a ring's rows lie: the layout of a row, and the memory-mapped tables."""
