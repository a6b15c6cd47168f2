"""``veles-lite serve`` on rows of a table, against the same net in scikit-learn behind Starlette."""

import contextlib
import functools
import json
import pickle
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.neural_network import MLPClassifier

from benchmarks.estimators import copy_weights
from benchmarks.peer import require_agreement
from benchmarks.server import ask, running, serving
from benchmarks.timing import Row, Work, compare
from veles_lite.backends import OpenCLDevice
from veles_lite.estimators import Classifier


def rows(device: OpenCLDevice) -> Iterator[Row]:
    samples, labels = make_classification(1000, 20, n_informative=10, n_classes=3, random_state=0)
    frame = pd.DataFrame(samples.round(4), columns=[f"column {number}" for number in range(1, 21)])
    ours = Classifier(epochs=2, normalization="none", device=device).fit(samples, labels)
    with warnings.catch_warnings(action="ignore"):
        theirs = MLPClassifier((128,), max_iter=1).fit(samples.astype(np.float32), labels)
    copy_weights(ours, theirs)
    requests = {
        "1 row of JSON": (json.dumps(frame[:1].to_dict("records")), "application/json"),
        "1,000 rows of JSON": (json.dumps(frame.to_dict("records")), "application/json"),
        "1,000 rows of CSV": (frame.to_csv(index=False), "text/csv"),
    }
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours.save_model(folder / "net.safetensors")
        (folder / "net.pickle").write_bytes(pickle.dumps((theirs, list(frame.columns))))
        servers = (
            stack.enter_context(serving(folder / "net.safetensors", "-d", device.spec)),
            stack.enter_context(running("benchmarks.serving_sklearn", folder / "net.pickle")),
        )
        for title, (body, media_type) in requests.items():
            request = "/predict", body.encode(), {"Content-Type": media_type}
            connections = [stack.enter_context(contextlib.closing(each.connect())) for each in servers]
            own, peer = (functools.partial(ask, connection, *request) for connection in connections)
            records = (each().json["predictions"] for each in (own, peer))
            require_agreement(title, *([list(x["probabilities"].values()) for x in each] for each in records))
            yield compare(f"Serving {title}", Work(own), {"scikit-learn": Work(peer)})
