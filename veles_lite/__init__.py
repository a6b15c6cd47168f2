"""Neural networks and their training loops as dataflow graphs of units, on OpenCL and NumPy."""

__version__ = "0.1.0"

__all__ = ["__version__"]
