"""`Classifier` against scikit-learn's ``MLPClassifier``, with the same net, optimizer, batch size and epochs.

Both sides get standardised float32 samples, with which the peer is quickest.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.datasets import load_digits, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale

from benchmarks.peer import require_agreement
from benchmarks.timing import Row, Work, compare
from veles_lite.backends import OpenCLDevice
from veles_lite.estimators import Classifier

#: Our accuracy may be this much below the peer's. The two draw different weights and orders.
_ACCURACY_TOLERANCE = 0.03


def rows(device: OpenCLDevice) -> Iterator[Row]:
    table = make_classification(20_000, 40, n_informative=20, n_classes=5, random_state=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield from _rows("digits", *load_digits(return_X_y=True), *_rivals(device, (100,), 32, epochs=20))
        yield from _rows("large table", *table, *_rivals(device, (256, 128), 200, epochs=5))


def _rivals(device: OpenCLDevice, widths: tuple[int, ...], batch: int, epochs: int) -> tuple[Any, Any]:
    layers = [*({"type": "all2all_relu", "output_sample_shape": x} for x in widths), {"type": "softmax"}]
    ours = Classifier(layers, epochs=epochs, minibatch_size=batch, optimizer="adam", device=device)
    ours.set_params(learning_rate=0.003, weights_decay=1e-4 / batch)  # The peer divides its alpha likewise.
    theirs = MLPClassifier(
        widths, batch_size=batch, max_iter=epochs, learning_rate_init=0.003, random_state=0
    )
    return ours, theirs.set_params(n_iter_no_change=epochs)


def _rows(name: str, samples: np.ndarray, labels: np.ndarray, ours: Any, theirs: Any) -> Iterator[Row]:
    samples = scale(samples).astype(np.float32)
    many = np.resize(samples, (90_000, samples.shape[1]))

    def row(title: str, call: Callable[[Any], object], target: float) -> Row:
        peers = {"MLPClassifier": Work(lambda: call(theirs))}
        return compare(f"{title}, {name}", Work(lambda: call(ours)), peers, target=target, rounds=3)

    def require_accuracy(call: Callable[[Any], Any]) -> None:
        own, peers = (call(each).score(samples, labels) for each in (ours, theirs))
        if own < peers - _ACCURACY_TOLERANCE:
            raise SystemExit(f"{name}: the accuracies, {own:.3f} and {peers:.3f}, are too far apart.")

    require_accuracy(lambda each: each.fit(samples, labels))
    yield row("fit", lambda each: each.fit(samples, labels), 1.5)
    copy_weights(ours, theirs)
    for given in (many, samples[:10], samples[:1]):
        require_agreement(f"predict, {name}", ours.predict_proba(given), theirs.predict_proba(given))
        yield row(f"predict of {len(given):,}", lambda each, given=given: each.predict(given), 1.5)
    for count in (len(samples), 200):
        require_accuracy(lambda each, n=count: each.partial_fit(samples[:n], labels[:n]))
        yield row(
            f"partial_fit of {count:,}", lambda each, n=count: each.partial_fit(samples[:n], labels[:n]), 1
        )


def copy_weights(ours: Classifier, theirs: MLPClassifier) -> None:
    """Give the fitted peer our weights, so that both compute the same from standardised samples."""
    layers = [
        unit for unit in ours.model_.trained.executable.units.values() if getattr(unit, "weights", None)
    ]
    for layer, weights, bias in zip(layers, theirs.coefs_, theirs.intercepts_, strict=True):
        weights[...], bias[...] = layer.weights.mem.T, layer.bias.mem
