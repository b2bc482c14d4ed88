"""Helpers that know nothing of steps or stores: arguments, signals, exit hooks, local files."""
