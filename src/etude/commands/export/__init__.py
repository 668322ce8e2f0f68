"""`etude export`."""
