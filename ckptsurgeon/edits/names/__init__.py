"""The commands that change which names exist: keep, drop, rename, extract, nest and duplicate."""
