"""Reinitialises the tensors of a model or a file. The entry point is `reinit.compute_initial_values`."""
