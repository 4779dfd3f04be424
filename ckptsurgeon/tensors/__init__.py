"""The lazy tensor graph: dtypes, byte sources, views, checksums and parallel reads. It never imports torch."""
