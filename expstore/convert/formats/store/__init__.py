"""Another expstore."""
