"""Playing episodes. Private: import from `etude`."""
