"""The targets of a reinitialisation: a file, a live model, and a file with its model."""
