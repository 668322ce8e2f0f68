"""Rules that turn rewards into advantages. Private: import from `etude`."""
