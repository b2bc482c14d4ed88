"""The memory-mapped ring and its samplers. It sees a store only through `persistence.source`."""
