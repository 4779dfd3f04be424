"""Applies the edits of the weights to their dependents at a save: routers, mirrors, configs and optimizers."""
