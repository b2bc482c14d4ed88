"""Rings and datasets in the shapes that other libraries ask for. Each module imports its own."""

from expstore.errors import check_platform

check_platform()
