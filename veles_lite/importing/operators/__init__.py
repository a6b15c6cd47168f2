"""The built-in readers: a module for each family of operators."""
