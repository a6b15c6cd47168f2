from veles_lite.prediction.model import Model as model_of  # noqa: F401, N813
