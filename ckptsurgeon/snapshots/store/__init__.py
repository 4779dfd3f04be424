"""A directory of snapshots, with its lock, catalog and garbage collection. `formats.snapshot` defines its files."""
