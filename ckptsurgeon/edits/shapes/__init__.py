"""The commands that change shapes: pick, resize, permute, reshape, split, concat, stack and unstack."""
