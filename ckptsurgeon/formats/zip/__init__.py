"""Zip archives whose records are read and written by offset, from several threads."""
