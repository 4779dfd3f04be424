"""Matching two implementations of one network by their activations. `matching.py` describes the method."""
