"""Matches a source's tensors to a destination's, for load, copy, restore and merge."""
