"""The nouns, free of torch. Private: import from `etude`."""
