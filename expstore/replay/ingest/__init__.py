"""Checking the steps that are added to a ring, and assigning them to episodes."""
