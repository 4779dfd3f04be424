"""Zip and tar archives that contain checkpoints, as stable-baselines3 and NeMo save them."""
