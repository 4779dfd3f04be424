"""The byte layouts of checkpoints. `table` lists the formats."""
