"""Small nets and training runs that, between them, launch every family of kernels.

The nets apply only smooth activations to a sum. At a kink such as ReLU's, a rounding difference in the input
could change the gradient, and a correct device would seem to be wrong.
"""

from __future__ import annotations

from typing import Any

import numpy as np

Layers = list[dict[str, Any]]

_IMAGES, _TOKENS, _SMALL = (16, 32, 32, 64), (16, 128, 256), (3, 9, 8, 6)
_SEQUENCES = (32, 64, 32)


def _window(kind: str, size: int, **settings: Any) -> dict[str, Any]:
    return {"type": kind, "kx": size, "ky": size, **settings}


def _conv(size: int, kernels: int = 64, **settings: Any) -> dict[str, Any]:
    return _window("conv", size, n_kernels=kernels, padding=size // 2, **settings)


#: For each family, the shape of the input and the layers.
NETS: dict[str, tuple[tuple[int, ...], Layers]] = {
    "dense": ((512, 1024), [{"type": "all2all_tanh", "output_sample_shape": 1024}]),
    "convolution 3x3": (_IMAGES, [_conv(3)]),
    "convolution, strided": (_IMAGES, [_conv(3, 128, sliding=2)]),
    "convolution, first layer": ((16, 64, 64, 3), [_conv(7, sliding=2)]),
    "convolution, few pixels": ((8, 4, 4, 256), [_conv(3, 256)]),
    "convolution, no padding": ((64, 12, 12, 32), [_window("conv", 5, n_kernels=64)]),
    "depthwise": (_IMAGES, [_conv(3, groups=64)]),
    "matrix products": ((16, 4, 128, 128), [{"type": "matmul", "inputs": ["input", "input"]}]),
    "LSTM": (_SEQUENCES, [{"type": "lstm", "output_sample_shape": 128}]),
    "GRU": (
        _SEQUENCES,
        [{"type": "gru", "output_sample_shape": 64, "bidirectional": True, "returns": "all"}],
    ),
    "batch norm": (_IMAGES, [{"type": "batch_norm", "activation": "silu"}]),
    "layer norm": (_TOKENS, [{"type": "layer_norm"}]),
    "group norm": (_IMAGES, [{"type": "group_norm", "groups": 8}]),
    "local response norm": (_IMAGES, [{"type": "norm"}]),
    "pooling": (_IMAGES, [_window("max_pooling", 3, sliding=2), _window("avg_pooling", 2)]),
    "global pooling": (_IMAGES, [{"type": "global_avg_pooling"}]),
    "stochastic pooling": (
        _SMALL,
        [_window("stochastic_pooling", 2, name="pool"), {"type": "depooling", "tied_to": "pool"}],
    ),
    "formulas": (_IMAGES, [{"type": "activation_gelu"}]),
    "softmax along an axis": (_TOKENS, [{"type": "activation_softmax"}]),
    "reductions": (_TOKENS, [{"type": "cumulative_sum", "axis": 1}, {"type": "reduce", "axes": [2]}]),
    "moving": (_IMAGES, [{"type": "transpose", "axes": (3, 1, 2)}]),
    "resizing": (_IMAGES, [{"type": "resize", "scale": 2, "mode": "linear"}]),
    "dropout": (_IMAGES, [{"type": "dropout"}]),
}


def trainings() -> dict[str, dict[str, Any]]:
    """Return the settings of workflows, whose weights are compared after three epochs."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (20, 8, 8, 3), np.uint8)
    normalize = {"type": "normalize", "mean": 128, "std": 64}

    def loader(labels: np.ndarray, *pipeline: Any, **settings: Any) -> dict[str, Any]:
        arrays = {"x_train": images, "y_train": labels}
        return {
            "arrays": arrays,
            "minibatch_size": 8,
            "validation_ratio": 0,
            "pipeline": [*pipeline, normalize],
            **settings,
        }

    tokens = {"x_train": [rng.integers(0, 5, 3 + n) for n in range(20)], "y_train": np.arange(20) % 4}
    augmentations = {"type": "random_translate", "padding": 1}, "random_horizontal_flip"
    return {
        "loader, softmax loss, update": {
            "layers": [{"type": "softmax"}],
            "loader_config": loader(np.arange(20) % 4, *augmentations, {"type": "cutout", "crop_size": 2}),
            "gd_config": {"gradient_moment": 0.9, "factor_ortho": 0.1},
            "updater_config": {"clip_norm": 1, "accumulate_steps": 2},
            "moving_average": 0.5,
        },
        "features of a frozen body": {
            "layers": [_conv(1, 4), {"type": "softmax"}],
            "loader_config": loader(np.arange(20) % 4),
            "frozen_epochs": 2,
        },
        "embedding, padded sequences": {
            "layers": [
                {"type": "embedding", "n_tokens": 5, "output_sample_shape": 8},
                {"type": "batch_norm", "activation": "tanh"},
                {"type": "dense", "output_sample_shape": 8},
                {"type": "reduce", "axes": [1]},
                {"type": "softmax"},
            ],
            "loader_config": {"arrays": tokens, "layout": "NT", "minibatch_size": 8, "validation_ratio": 0},
        },
        "streaming, loss of pixels": {
            "layers": [_conv(1, 3)],
            "loader_config": loader(rng.integers(0, 3, (20, 8, 8)), targets="masks", streaming=True),
            "loss_function": "pixels",
        },
    }
