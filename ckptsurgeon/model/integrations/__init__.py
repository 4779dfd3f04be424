"""Support for models that transformers, peft or accelerate has built or modified."""
