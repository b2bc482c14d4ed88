"""Named arrays as steps, whichever container they come from."""
