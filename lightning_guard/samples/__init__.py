"""Which samples are in a batch, and what is wrong with those that cannot be loaded."""
