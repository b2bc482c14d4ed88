"""The commit log: adding entries to it, folding them into checkpoints, and reading a version."""
