"""Our dependencies on other libraries' unstable interfaces: one module per library, pinned by tests."""
