"""Runs init code on proxies of a model's tensors, and records its simple fills."""
