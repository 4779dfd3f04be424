"""Torch tensors on any device: lazy views of them, statistics, random values, and planned writes."""
