"""From batches to committed shards. Nothing here imports Polars or Numba."""
