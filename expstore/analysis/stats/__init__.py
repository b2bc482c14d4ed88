"""Scores over tasks and runs, and their intervals."""
