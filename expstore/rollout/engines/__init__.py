"""Running jobs in local processes or as Ray tasks."""
