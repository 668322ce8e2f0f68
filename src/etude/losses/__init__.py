"""Losses, written with tensor methods so that they import without torch. Private: import from `etude`."""
