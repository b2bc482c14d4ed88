"""Shards, the files that hold steps, in Parquet and in JSONL."""
