"""Layers and training."""
