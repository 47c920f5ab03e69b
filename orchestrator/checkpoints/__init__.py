"""Hugging Face checkpoints: what they must hold, and how to read and write them."""
