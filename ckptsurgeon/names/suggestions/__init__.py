"""Suggestions that are shown to the user and never applied: "did you mean", and likely renames."""
