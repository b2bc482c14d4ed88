"""The memory-mapped ring. It sees a store only through `source.Source`."""
