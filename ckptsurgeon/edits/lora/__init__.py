"""LoRA adapters: reading, merging, summing and extracting them, and changing their rank."""
