"""Runs in a browser and in pictures. Private: import from `etude`."""
