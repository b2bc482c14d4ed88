"""The shared state of training runs, which is kept beside the commit log."""
