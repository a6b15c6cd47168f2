"""How the layer ``reduce`` computes on either backend, and how it is imported."""
