"""The insides of the training loop."""
