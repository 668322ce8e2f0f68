"""Calls into users' code on a thread or in a worker process, with a deadline."""
