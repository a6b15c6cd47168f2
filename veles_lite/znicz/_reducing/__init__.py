"""How the layer ``reduce`` computes, on either backend."""
