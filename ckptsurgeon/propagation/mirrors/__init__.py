"""Applies the edits of the weights to their mirrors, such as an EMA or unknown optimizer state."""
