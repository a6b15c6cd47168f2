"""The private parts of the training loop."""
