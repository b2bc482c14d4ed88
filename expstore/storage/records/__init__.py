"""The JSON documents that describe a store: log entries, and their records of files."""
