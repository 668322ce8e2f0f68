"""Environments, and the places where they run. Private: import from `etude`."""
