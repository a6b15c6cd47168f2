"""Importing nets from ONNX, PyTorch, the hub and snapshots, for `veles_lite.import_model`."""

from __future__ import annotations

import os
import sys
from typing import Any

from veles_lite.importing.hub import is_repository, read_repository
from veles_lite.importing.onnx import read_onnx
from veles_lite.net import Net
from veles_lite.net.input_checks import checked
from veles_lite.snapshots.container import SnapshotError
from veles_lite.snapshots.sources import snapshot_of
from veles_lite.snapshots.stored_net import missing_types, stored_net
from veles_lite.snapshots.trained import stored_preprocessing
from veles_lite.support.remedies import code, remedy
from veles_lite.workflow import Workflow
from veles_lite.znicz.softmax import APPENDED
from veles_lite.znicz.training.live_net import net_of
from veles_lite.znicz.training.objective import LOGITS, without_softmax
from veles_lite.znicz.training.signatures import as_trained


def import_net(source: Any, example: Any) -> Net:
    if _is_onnx(source):
        return read_onnx(source, example)
    if _is_module(source):
        from veles_lite.importing.torch import read_module

        return read_module(source, example)
    if is_repository(source):
        return read_repository(source, example)
    net = _read(source)
    if example is not None:  # Our own nets have all their sizes, so an example is only checked.
        checked("an example", example if isinstance(example, tuple) else [example], net.inputs_as_in_source())
    return net


def is_foreign(source: Any) -> bool:
    """Whether `source` is an ONNX file, a PyTorch module or a hub model. No server is asked."""
    return _is_onnx(source) or _is_module(source) or is_repository(source)


def _is_module(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _is_onnx(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".onnx")


def _read(source: Any) -> Net:
    """Return the net of a `Net`, a workflow or a snapshot of our own."""
    if isinstance(source, Net):
        return without_softmax(source.replace())
    if isinstance(source, Workflow) and (net := net_of(source, with_state=True)) is not None:
        return as_trained(without_softmax(net), stored_preprocessing(snapshot_of(source)))
    snapshot = snapshot_of(source)
    if (missing := missing_types(snapshot)) is None:
        predicting = remedy("{}", code("load_model(..., workflow=FILE)"), otherwise="predict --workflow FILE")
        raise SnapshotError(
            f"The net of {snapshot.path} has units that only its workflow can make. Use {predicting}, "
            "or train on with --start-from."
        )
    if missing:
        raise SnapshotError(
            f"{snapshot.path} has the layer types {missing}: import the module that defines them."
        )
    whole, preprocessing = stored_net(snapshot), stored_preprocessing(snapshot)
    net = without_softmax(whole)
    if preprocessing is None and snapshot.data is None:
        return net
    with snapshot.trusting():
        net = as_trained(net, preprocessing)
    if APPENDED in whole and LOGITS not in whole and net.signature.output.is_probability:
        # This run was trained with a softmax after probabilities, so its net has learned them as logits.
        return net.with_signature(net.signature.with_output(meaning="logits"))
    return net
