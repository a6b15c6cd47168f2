"""Prediction with trained nets. `veles_lite.load_model` gives a `Model`.

`model` reads what users give, `predictor` runs one net on it, and `results` writes the answers.
"""

from veles_lite.prediction.model import Model

__all__ = ["Model"]
