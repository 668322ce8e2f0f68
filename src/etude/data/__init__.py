"""Readers and writers of task and episode files. Private: import from `etude`."""
