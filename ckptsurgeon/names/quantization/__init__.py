"""Detects quantized weights: known layouts, declared settings, and inference from structure."""
