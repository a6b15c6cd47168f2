"""Prediction with trained nets. `veles_lite.load_model` gives a `Model`.

`model` reads what users give, and `pieces` cuts that into chunks. `predictor` runs one net on a chunk, batch
by batch through `intake`. `results` writes the answers for the command line.
"""

from veles_lite.prediction.model import Model

__all__ = ["Model"]
