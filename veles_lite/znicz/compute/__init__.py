"""The arithmetic behind the layers: code that builds and launches their kernels, and its NumPy versions."""
