"""What an evaluator needs to score a pass: copies of its outputs, and the weights of classes."""
