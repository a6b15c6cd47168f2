"""The engine's contact with OpenCL: finding devices, buffers, programs and launches."""
