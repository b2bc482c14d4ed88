"""Changing and looking after what is stored. All of it is safe beside live writers and readers."""
