"""Finds and classifies mirrors: tensors that correspond to the weights, such as an EMA or optimizer state."""
