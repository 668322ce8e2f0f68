"""Built-in agents. Private: import from `etude`."""
