"""Saving a step, and running it again in a fresh process."""
