"""Readers of dropout and stochastic depth."""

from __future__ import annotations

from typing import Any

from veles_lite.importing.builder import Frame, Graph, Tensor, Unsupported, known, reads


@reads("Dropout")
def _read_dropout(
    graph: Graph, x: Tensor, ratio: Any = None, training_mode: Any = None, *, seed: int | None = None
) -> Tensor:
    """Add a layer that drops values in training, whichever mode the source was saved in."""
    probability = 0.5 if ratio is None else _probability(ratio)
    if probability and seed is not None and training_mode is not None and known(training_mode, "a mode"):
        raise Unsupported("in training, with a seed of its own")
    return _add_dropout(graph, "dropout", x, probability)


@reads("DropPath")
def _read_drop_path(
    graph: Graph, x: Tensor, *, ratio: float, scales: bool = True, per_sample: bool = True
) -> Tensor:
    if ratio and per_sample:
        _require_samples_first(x)
    return _add_dropout(
        graph, "drop_path", x, _probability(ratio), per_sample=bool(per_sample), scales=bool(scales)
    )


@reads("ChannelDropout")
def _read_channel_dropout(graph: Graph, x: Tensor, *, ratio: float) -> Tensor:
    """Add PyTorch's ``Dropout2d``, which drops whole channels of axis 1."""
    if ratio:
        _require_samples_first(x)
    return _add_dropout(graph, "channel_dropout", x, _probability(ratio), along=[1])


def _add_dropout(
    graph: Graph, layer_type: str, x: Tensor, probability: float, along: Any = (), **settings: Any
) -> Tensor:
    if not probability:
        return x
    frame = Frame(x, along=along, last=True)
    return frame.restored(graph.layer(layer_type, *frame.inputs, dropout_ratio=probability, **settings))


def _probability(ratio: Any) -> float:
    """Return the ratio as it was written: the float32 nearest to 0.1 gives exactly 0.1."""
    return float(str(known(ratio, "a ratio").reshape(())))


def _require_samples_first(x: Tensor) -> None:
    if x.batch_axis != 0 or x.shape[0] != x.graph.batch_size:
        raise Unsupported("on a tensor whose first axis is not the batch")
