"""Making batches: a sampler chooses rows, and a plan says what to fetch around them.

`sampler.Batcher` is the one path from a plan to a batch, and `plans.table` lists the plans.
"""
