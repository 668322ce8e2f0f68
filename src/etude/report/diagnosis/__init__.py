"""Which tasks fail, and why, from the episodes of an evaluation."""
