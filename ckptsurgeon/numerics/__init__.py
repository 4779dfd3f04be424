"""Lazy tensors that are computed with NumPy: casts, weighted sums, reductions and dequantization."""
