"""Using a trained net: from a snapshot to a forward-only workflow. `veles_lite.load_model` is the way in."""

from veles_lite.prediction.model import Model

__all__ = ["Model"]
