"""Turns a model from any source into a `Net`, for `veles_lite.import_model`.

`onnx`, `torch` and `hub` each read one kind of source. They hand its operators to `builder`, whose *readers*
in `operators` add the matching layers. `configs` and `processors` read how a model's images are prepared, and
`signatures` records that in the net.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from veles_lite.net import Net
from veles_lite.net.input_checks import checked_batches
from veles_lite.pretrained.finding import is_repository
from veles_lite.snapshots.container import SnapshotError
from veles_lite.snapshots.sources import snapshot_of
from veles_lite.snapshots.stored_net import missing_types, stored_net
from veles_lite.snapshots.trained import stored_preprocessing
from veles_lite.support.remedies import code, remedy
from veles_lite.workflow import Workflow
from veles_lite.znicz.softmax import APPENDED
from veles_lite.znicz.training.live_net import net_of
from veles_lite.znicz.training.objective import LOGITS, without_softmax
from veles_lite.znicz.training.signatures import with_trained_signature


def import_net(source: Any, example: Any) -> Net:
    """Import `source` with the importer for its kind. `import_model` describes the arguments."""
    if _is_onnx(source):
        from veles_lite.importing.onnx import read_onnx

        return read_onnx(source, example)
    if _is_module(source):
        from veles_lite.importing.torch import read_module

        return read_module(source, example)
    if is_repository(source):
        from veles_lite.importing.hub import read_repository

        return read_repository(source, example)
    net = _read_own(source)
    if example is not None:  # Our own nets have all their sizes, so an example is only checked.
        checked_batches(
            "an example", example if isinstance(example, tuple) else [example], net.inputs_as_in_source()
        )
    return net


def is_foreign(source: Any) -> bool:
    """Whether `source` is an ONNX file, a PyTorch module or a hub model. No server is asked."""
    return _is_onnx(source) or _is_module(source) or is_repository(source)


def _is_module(source: Any) -> bool:
    nn = sys.modules.get("torch.nn")  # If PyTorch has not been imported, no module can exist.
    return nn is not None and isinstance(source, nn.Module)


def _is_onnx(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".onnx")


def _read_own(source: Any) -> Net:
    """Return the net of a `Net`, a workflow or a snapshot, without the layers appended for the loss."""
    if isinstance(source, Net):
        return without_softmax(source.replace())
    if isinstance(source, Workflow) and (net := net_of(source, with_state=True)) is not None:
        return with_trained_signature(without_softmax(net), stored_preprocessing(snapshot_of(source)))
    snapshot = snapshot_of(source)
    if (missing := missing_types(snapshot)) is None:
        advice = remedy("{}", code("load_model(..., workflow=FILE)"), otherwise="predict --workflow FILE")
        raise SnapshotError(
            f"The net of {snapshot.path} has units that only its workflow can make. Use {advice}, "
            "or train on with --start-from."
        )
    if missing:
        raise SnapshotError(
            f"{snapshot.path} has the layer types {missing}: import the module that defines them."
        )
    with_loss_layers, preprocessing = stored_net(snapshot), stored_preprocessing(snapshot)
    net = without_softmax(with_loss_layers)
    if preprocessing is None and snapshot.data is None:
        return net
    with snapshot.errors_as_damage():
        net = with_trained_signature(net, preprocessing)
    has_softmax_only = APPENDED in with_loss_layers and LOGITS not in with_loss_layers
    if has_softmax_only and net.signature.output.is_probability:
        # The output looks like probabilities, but this run applied a softmax to it, and so trained logits.
        return net.with_signature(net.signature.with_output(meaning="logits"))
    return net
