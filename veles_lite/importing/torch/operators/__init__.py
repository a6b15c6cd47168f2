"""The built-in translators of PyTorch's operators: a module for each family."""
