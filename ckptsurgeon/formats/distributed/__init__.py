"""Checkpoints of distributed training: DCP directories, DeepSpeed's ZeRO directories, and one file for each rank."""
