"""The Parquet files of the small tables: episodes, labels, evals and metrics."""
