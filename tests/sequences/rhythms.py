"""Small sets of sequences, and runs on them."""

import numpy as np

from tests.snapshots.support import new_run
from veles_lite.znicz.blocks import attention

#: A net with running statistics, random masks and recurrent states, whose layers need different padding.
LAYERS = [
    {"type": "conv1d", "name": "conv", "n_kernels": 4, "kx": 3, "padding": "causal"},
    {"type": "batch_norm", "activation": "tanh"},
    {"type": "avg_pooling1d", "name": "pool", "kx": 2},
    attention("attention", "pool", 4, heads=2),
    {"type": "dropout", "dropout_ratio": 0.1},
    {"type": "gru", "output_sample_shape": 3, "returns": "all"},
    {"type": "lstm", "name": "lstm", "output_sample_shape": 5, "bidirectional": True},
    {"type": "softmax"},
]
LSTM = LAYERS[-2:]


def rhythms(train=30, test=8):
    """Return lists of sequences of 4 to 11 steps. One channel swings slowly or fast, and one is noise."""
    rng, is_fast = np.random.default_rng(0), np.arange(train + test) % 2
    x = []
    for index, fast in enumerate(is_fast):
        steps = np.arange(4 + index * 3 % 8)
        swing = np.sin(steps * (2.5 if fast else 0.4) + rng.uniform(0, 6))
        x.append(np.column_stack([swing, rng.normal(100, 20, len(steps))]).astype(np.float32))
    y = np.array(["slow", "fast"])[is_fast]
    return {"x_train": x[:train], "y_train": y[:train], "x_test": x[train:], "y_test": y[train:]}


def stacked(arrays, fill=np.nan, steps=11):
    """Return `arrays` with each list padded into one array. Unless `fill` is NaN, lengths are added."""
    arrays = dict(arrays)
    for part in ("train", "test"):
        x = arrays[f"x_{part}"]
        pads = [[(0, steps - len(each)), *[(0, 0)] * (each.ndim - 1)] for each in x]
        arrays[f"x_{part}"] = np.array(
            [np.pad(*each, constant_values=fill) for each in zip(x, pads, strict=True)]
        )
        if not np.isnan(fill):
            arrays[f"lengths_{part}"] = np.array([len(each) for each in x])
    return arrays


def turned(arrays):
    """Return `arrays` with the channels before the steps."""

    def turn(x):
        return [each.T for each in x] if isinstance(x, list) else x.swapaxes(1, 2)

    return {name: turn(x) if name.startswith("x") else x for name, x in arrays.items()}


def run_on(arrays, layers=LAYERS, epochs=2, gd_config=None, **loader):
    loader = {"layout": "NTC", "pipeline": []} | loader
    return new_run(layers, epochs, arrays, loader, gd_config=gd_config or {"learning_rate": 0.05})
