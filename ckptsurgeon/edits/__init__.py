"""The edits: functions from an `Index` to a new one. They compose lazy tensors and are independent of file formats."""
