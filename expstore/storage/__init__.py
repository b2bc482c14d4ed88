"""The files of a store: folders, the commit log, checkpoints and shards."""
