"""Reading a store: selections of episodes as tables, batches and rings."""
