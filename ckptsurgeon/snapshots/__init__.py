"""Capturing snapshots, storing them in memory or on disk, and restoring them."""
