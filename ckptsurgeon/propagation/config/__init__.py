"""Updates the config of each model after the edits: layer counts and lists, ties, token ids, labels and dtype."""
