"""The one way from blocks of steps to shards: buffer, encode, upload, and commit by a policy."""
