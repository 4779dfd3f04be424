"""`merge` and `average`: a table of merge methods, and the edit that applies one to each tensor."""
