"""The Parquet files of the small tables: episodes, evals and metrics."""
