"""Reading and writing kinds of file, whoever made them: text, CSV, HDF5, pickles, Parquet."""
