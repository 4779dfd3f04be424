"""Planning, validating and committing in-place writes into a live model."""
