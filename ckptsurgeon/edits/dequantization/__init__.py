"""Decoding quantized weights, for the dequantize command and for the sources of other commands."""
