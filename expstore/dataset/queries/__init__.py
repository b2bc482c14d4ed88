"""Everything that needs Polars. It is loaded on first use, since a forked process cannot use it."""
