"""The `expstore` command: argument parsing and printing only."""

from expstore.cli.app import main

__all__ = ["main"]
