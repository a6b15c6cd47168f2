"""The layers that are public only by their types, and not as classes."""
