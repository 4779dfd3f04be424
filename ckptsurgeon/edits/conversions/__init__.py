"""The conversions that transformers declares between its files and its models, as lazy edits."""
