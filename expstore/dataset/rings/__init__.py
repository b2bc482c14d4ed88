"""Filling rings from a dataset, at once or an epoch at a time."""
