"""Turning batches into committed shards. Nothing here imports Polars or Numba."""
