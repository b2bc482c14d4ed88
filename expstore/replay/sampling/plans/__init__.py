"""The kinds of batch. A new one is a subclass of `plan.Plan`, and a line in `table.PLANS`."""
