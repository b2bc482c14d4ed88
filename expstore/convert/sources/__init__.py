"""Finding and opening the files to import, wherever and however they are packed."""
