"""Moving steps between a ring and a store, which know nothing of each other."""
