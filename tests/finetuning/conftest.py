from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.cli.conftest import cli  # noqa: F401
from veles_lite import save_model
from veles_lite.net import Net

BACKBONE = [
    {"type": "conv", "name": "stem", "n_kernels": 4, "kx": 3, "ky": 3, "weights_stddev": 0.5},
    {"type": "batch_norm", "name": "norm", "activation": "relu"},
    {"type": "global_avg_pooling", "name": "pool"},
    {"type": "dropout", "name": "drop", "dropout_ratio": 0.2},
    {"type": "all2all", "name": "fc", "output_sample_shape": 7},
]


@pytest.fixture
def finetune(cli, rng):  # noqa: F811
    """Runs the workflow on ``photos`` of three colours. Settings are keywords, with ``__`` for a dot."""
    for number in range(18):
        (folder := Path("photos", ("red", "green", "blue")[number % 3])).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(100, size=(20 + number, 24, 3), dtype=np.uint8)
        pixels[..., number % 3] += 150
        Image.fromarray(pixels).save(folder / f"{number}.png")
    save_model(Net.from_layers(BACKBONE, (10, 12, 3)), "tiny.safetensors")

    def run(*words, **settings):
        settings = {"weights": "tiny.safetensors", "minibatch_size": 6} | settings
        overrides = [f"root.finetune.{name.replace('__', '.')}={value!r}" for name, value in settings.items()]
        return cli("finetune", "--data", "photos", "-a", "numpy", *overrides, *words)

    return run
