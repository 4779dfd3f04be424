"""GGUF, the format of llama.cpp. It can be read, but not written."""
