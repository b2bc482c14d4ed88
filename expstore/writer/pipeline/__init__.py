"""Steps are buffered, encoded into shards, uploaded, and committed by a policy."""
