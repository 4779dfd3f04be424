"""Human-readable results: `inspect`, `check`, `diff` and the listing of a store."""
