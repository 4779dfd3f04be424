"""The pick and resize commands for a config key, which edit every tensor that has its axis."""
