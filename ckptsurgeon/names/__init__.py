"""Tensor names: selectors, rename rules, ties, quantized layouts, and matching between two sets of names."""
