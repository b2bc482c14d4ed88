"""The kinds of batch. A new one is a subclass of `plan.Plan`, and a line in `table.PLANS`."""

from expstore.replay.sampling.lookup import read

__all__ = ["read"]
