"""Recipes, the training loop, evaluation and the run folder. Private: import from `etude`."""
