"""Looking after a store. All of it is safe beside live writers and readers."""
