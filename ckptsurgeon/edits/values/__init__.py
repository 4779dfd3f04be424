"""The commands that assign new values to tensors: cast, scale, map, insert and copy."""
