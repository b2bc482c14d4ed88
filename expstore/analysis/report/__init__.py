"""The HTML report, and the pictures in it."""
