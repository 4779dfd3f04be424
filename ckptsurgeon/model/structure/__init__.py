"""The structure of a live model: its modules, tensors, ties and computed weights, by name."""
