"""The format-independent model of a checkpoint: its `Index`, its pickled values, and the `Report` of its edits."""
