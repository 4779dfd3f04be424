"""Reading files locally, from the hub or through fsspec, and writing them atomically."""
