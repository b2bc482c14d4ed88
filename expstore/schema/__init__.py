"""What steps and episodes are made of, with no knowledge of files."""
