"""Hugging Face directories: their weights, config, adapters and other files."""
