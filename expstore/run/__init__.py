"""Training state that processes share through a store."""
