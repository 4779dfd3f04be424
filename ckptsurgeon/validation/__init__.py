"""The invariants that every save must satisfy, and that `check` reports on."""
