"""Environments for several speakers."""
