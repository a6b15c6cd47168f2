"""Tries a device: every family of kernels against NumPy, and its speed."""
