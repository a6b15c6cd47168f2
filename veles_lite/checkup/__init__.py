"""Checks a device: it compares every family of kernels with NumPy, and measures its speed."""
