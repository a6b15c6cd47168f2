"""What launches the layers' kernels, and its NumPy twins."""
