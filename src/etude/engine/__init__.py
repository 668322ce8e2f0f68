"""The local model: roles, prefix tree, sampler and learner. Private: import from `etude`."""
