"""Rings and datasets in the shapes that other libraries ask for. Each module imports its own."""
