"""The set command, which assigns non-tensor values, config keys and metadata."""
