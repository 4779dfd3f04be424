"""The byte layout of `torch.distributed.checkpoint` (DCP). Both `huggingface` and `distributed` build on it."""
