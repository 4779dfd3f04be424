"""Live optimizers, and the changes to their state when parameters get new values."""
