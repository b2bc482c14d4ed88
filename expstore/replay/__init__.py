"""The memory-mapped ring and its samplers.

A ring sees a store only through `persistence.source`, and `transfer.link`, which it imports late.
"""
