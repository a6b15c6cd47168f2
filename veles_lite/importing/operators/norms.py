"""Readers of the normalisations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from veles_lite.importing.builder import Frame, Graph, Tensor, Unsupported, known, reads


class _Affine:
    """The ``y * scale + shift`` after a normalisation, shared out between the layer and a formula.

    The layer takes `scale` and `shift` as its parameters if they are constants of the given `shape`, which
    has as many axes as the normalised tensor. A formula applies what is left. With None for `shape`, the
    formula applies both.
    """

    def __init__(self, scale: Tensor | None, shift: Tensor | None, shape: tuple[int, ...] | None) -> None:
        given = [x for x in (scale, shift) if x is not None]
        is_learned = any(x.is_learned for x in given)

        def layer_can_take(x: Tensor | None) -> bool:
            """Whether the layer can take `x`. A layer learns all its parameters or none."""
            if x is None or shape is None:
                return x is None
            return x.is_constant and x.is_learned == is_learned and x.with_rank(len(shape)).shape == shape

        #: Whether the source has a scale or a shift, and has frozen them.
        self.is_frozen = bool(given) and all(x.is_constant for x in given) and not is_learned
        #: The scale and the shift that the layer takes as its parameters.
        self.weights = scale if layer_can_take(scale) else None
        self.bias = shift if layer_can_take(scale) and layer_can_take(shift) else None
        self._scale = scale if self.weights is None else None
        self._shift = shift if self.bias is None else None

    @classmethod
    def of_channels(cls, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> _Affine:
        """Make one for a scale and a shift that run along axis 1 of `x`."""
        return cls(_along_channels(x, scale), _along_channels(x, shift), (1, x.shape[1], *[1] * (x.ndim - 2)))

    def layer(
        self, graph: Graph, layer_type: str, x: Tensor, order: Any = None, state: Any = None, **settings: Any
    ) -> Tensor:
        """Add the layer. `order` transposes the parameters' axes, and `state` has its running statistics."""
        own = {"weights": self.weights, "bias": self.bias}
        if order is not None:
            own = {name: p and p.with_rank(len(order)).transposed(order) for name, p in own.items()}
        included = {f"include_{name}": own[name] is not None for name in own}
        return graph.layer(layer_type, x, parameters=own | (state or {}), **included, **settings)

    def apply_rest(self, graph: Graph, y: Tensor) -> Tensor:
        """Apply what the layer did not take to its output `y`, which is in the source's layout."""
        if self._scale is not None and self._shift is not None:
            return graph.formula("x0 * x1 + x2", y, self._scale, self._shift)
        y = y if self._scale is None else graph.formula("x0 * x1", y, self._scale)
        return y if self._shift is None else graph.formula("x0 + x1", y, self._shift)


def _along_channels(x: Tensor, vector: Tensor | None) -> Tensor | None:
    """Reshape `vector` so that it broadcasts along axis 1 of `x`."""
    return vector and vector.reshaped((1, -1, *[1] * (x.ndim - 2)))


@reads("BatchNormalization")
def _read_batch_norm(
    graph: Graph,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    """Add a layer that can train, whichever mode the source was saved in."""
    if mean is None or variance is None:
        raise Unsupported("without running statistics")
    wide = x.reshaped((-1, 1)) if x.ndim == 1 else x  # A vector has one channel.
    if epsilon == 0 or not (mean.is_constant and variance.is_constant):  # The layer cannot do these cases.
        if training_mode:
            raise Unsupported("in training, with computed statistics or without an epsilon")
        fixed = (graph.constant(known(each)) if each.is_constant else each for each in (mean, variance))
        y = graph.formula(
            "(x0 - x1) / sqrt(x2 + x3)", wide, *(_along_channels(wide, x) for x in fixed), epsilon
        )
        return _scale_and_shift(graph, y, scale, bias).reshaped(x.shape)
    if mean.shape != wide.shape[1:2] or variance.shape != mean.shape:
        raise Unsupported(f"with statistics of the shapes {mean.shape} and {variance.shape} for {x.shape}")
    frame, affine = Frame(wide, along=[1], last=True), _Affine.of_channels(wide, scale, bias)
    y = affine.layer(
        graph,
        "batch_norm",
        frame.inputs[0],
        state={"running_mean": mean, "running_var": variance},
        frozen=affine.is_frozen,
        epsilon=epsilon,
        momentum=round(1 - momentum, 7),  # ONNX's momentum is the weight of the old value, as a float32.
    )
    return affine.apply_rest(graph, frame.restored(y)).reshaped(x.shape)


@reads("LRN")
def _read_lrn(
    graph: Graph, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size % 2 == 0:
        raise Unsupported(f"of the even size {size}")
    frame = Frame(x, along=[1], last=True)
    return frame.restored(graph.layer("norm", *frame.inputs, alpha=alpha / size, beta=beta, k=bias, n=size))


@reads("GroupNormalization")
def _read_group_norm(
    graph: Graph,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if num_groups < 1 or x.shape[1] % num_groups:
        raise Unsupported(f"of {x.shape[1]} channels in {num_groups} groups")
    if graph.opset >= 21 or num_groups == x.shape[1]:
        return _group_norm(graph, x, scale, bias, num_groups, epsilon)
    # Before opset 21, the scale and the bias have one value for each group, and not for each channel.
    groups = _group_norm(graph, x, None, None, num_groups, epsilon).reshaped((x.shape[0], num_groups, -1))
    return _scale_and_shift(graph, groups, scale, bias).reshaped(x.shape)


@reads("InstanceNormalization")
def _read_instance_norm(
    graph: Graph, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float = 1e-5
) -> Tensor:
    if not _is_exported_group_norm(graph, x):
        return _group_norm(graph, x, scale, bias, x.shape[1], epsilon)
    y = _Affine(None, None, None).layer(
        graph, "group_norm", graph.as_stored(x), groups=x.shape[1], epsilon=epsilon
    )
    y = y.with_view(x.view)
    pairs = ((scale, 1), (bias, 0))
    is_identity = all(
        each is None or (each.is_constant and (known(each) == value).all()) for each, value in pairs
    )
    return y if is_identity else _scale_and_shift(graph, y, scale, bias)


def _is_exported_group_norm(graph: Graph, x: Tensor) -> bool:
    """Whether axis 1 of `x` counts groups of the channels that lie in memory.

    PyTorch exports a group norm as a reshape to (batch, groups, rest) and an instance norm.
    """
    view = x.view
    if not view.has_batch or view.axes[0] != (0,) or len(view.axes[1]) != 1:
        return False
    stored, innermost = graph.as_stored(x), math.prod(view.factors[view.axes[1][0] :])
    return stored.shape[-1] == innermost > x.shape[1]


def _group_norm(
    graph: Graph, x: Tensor, scale: Tensor | None, bias: Tensor | None, groups: int, epsilon: float
) -> Tensor:
    # If axis 0 is not just the batch, one sample of the net holds several that are normalised separately.
    if x.view.axes[0] != (0,) or not x.view.has_batch:
        y = graph.node("LayerNormalization", x.reshaped((x.shape[0], groups, -1)), epsilon=epsilon)
        return _scale_and_shift(graph, y.reshaped(x.shape), scale, bias)
    frame, affine = Frame(x, along=[1], last=True), _Affine.of_channels(x, scale, bias)
    if groups == x.shape[1] and math.prod(x.shape[2:]) > 1:
        y = affine.layer(graph, "instance_norm", frame.inputs[0], epsilon=epsilon)
    else:
        y = affine.layer(graph, "group_norm", frame.inputs[0], groups=groups, epsilon=epsilon)
    return affine.apply_rest(graph, frame.restored(y))


def _scale_and_shift(graph: Graph, y: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    return _Affine(_along_channels(y, scale), _along_channels(y, bias), None).apply_rest(graph, y)


@reads("TrackedInstanceNormalization")
def _read_tracked_instance_norm(
    graph: Graph,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
) -> Tensor:
    """Add PyTorch's instance norm with running statistics. `momentum` is the weight of the new value."""
    if x.view.axes[0] != (0,) or not x.view.has_batch:
        raise Unsupported("with running statistics, on a batch that shares its axis with something else")
    frame, affine = Frame(x, along=[1], last=True), _Affine.of_channels(x, scale, bias)
    y = affine.layer(
        graph,
        "tracked_instance_norm",
        frame.inputs[0],
        state={"running_mean": mean, "running_var": variance},
        frozen=affine.is_frozen,
        epsilon=epsilon,
        momentum=momentum,
    )
    return affine.apply_rest(graph, frame.restored(y))


@reads("LayerNormalization")
def _read_layer_norm(
    graph: Graph,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    num_outputs: int = 1,
) -> Any:
    """Add the layer. It ignores `stash_type`, and takes its statistics in the net's precision."""
    y = _over_last_axes(graph, "layer_norm", x, scale, bias, axis, epsilon)
    if num_outputs == 1:
        return y
    axes = np.arange(x.axis(axis), x.ndim)
    mean = graph.node("ReduceMean", x, axes)
    variance = graph.node("ReduceMean", graph.formula("(x0 - x1) * (x0 - x1)", x, mean), axes)
    return y, mean, graph.formula("1 / sqrt(x0 + x1)", variance, epsilon)


@reads("RMSNormalization")
def _read_rms_norm(
    graph: Graph,
    x: Tensor,
    scale: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return _over_last_axes(graph, "rms_norm", x, scale, None, axis, epsilon)


def _over_last_axes(
    graph: Graph,
    layer_type: str,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    axis: int,
    epsilon: float,
) -> Tensor:
    """Normalise over the axes from `axis` on. They keep their order in memory, as do the parameters."""
    first = x.axis(axis)
    along = [each for each in x.memory_order() if each >= first]
    frame, affine = Frame(x, along=along, last=True), _Affine(scale, bias, (1,) * first + x.shape[first:])
    y = affine.layer(
        graph, layer_type, frame.inputs[0], order=[*range(first), *along], axis=-len(along), epsilon=epsilon
    )
    return affine.apply_rest(graph, frame.restored(y))
