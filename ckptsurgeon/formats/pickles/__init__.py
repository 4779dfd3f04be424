"""Pickles, read and written without running them, and their nested containers as dotted names."""
