"""Making batches: a sampler chooses rows, and a plan says what to fetch around them."""
