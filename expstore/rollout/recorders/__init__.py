"""The wrappers that record a Gymnasium Env or VectorEnv."""
