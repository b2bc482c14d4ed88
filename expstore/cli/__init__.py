"""The `expstore` command. It parses arguments and prints, and the library does the work."""

from expstore.cli.app import main

__all__ = ["main"]
