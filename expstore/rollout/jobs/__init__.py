"""One worker's share of a collection or an evaluation."""
