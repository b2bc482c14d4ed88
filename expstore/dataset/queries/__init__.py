"""Polars frames and expressions. They load on first use, as a forked process cannot use Polars."""
