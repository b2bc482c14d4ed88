"""Reading a sheet of labels for `expstore tag`. Importing its modules loads Polars."""
