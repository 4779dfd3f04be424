"""A live `nn.Module`: its tensors by name, its optimizers and ranks, and in-place writes."""
