"""Reproduces a constructor's values: with a user's factory, an inferred one, or audited init methods."""
