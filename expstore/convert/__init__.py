"""Importing and exporting. Each outside format has a module; the others are what they share."""
