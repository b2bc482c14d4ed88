"""The outside formats, a module or a package each."""
