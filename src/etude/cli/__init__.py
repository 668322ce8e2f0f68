"""The command. Private: import from `etude`."""
