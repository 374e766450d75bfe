"""Several ranks: one message for all, and why they hang."""
