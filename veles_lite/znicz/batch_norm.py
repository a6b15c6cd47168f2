"""Batch normalisation (Ioffe and Szegedy, 2015), with PyTorch's conventions."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Self

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import MissingAttributeError
from veles_lite.memory import Array
from veles_lite.net.fusion import ChannelSums, Fusion
from veles_lite.net.layer import STEPWISE, Padding, Scaling, Settings, Shapes, inherited_traits
from veles_lite.net.node import Node
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.support.ranges import require_number
from veles_lite.workflow import Workflow
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.bases.activated import Activated
from veles_lite.znicz.compute.batch_rows import BatchRows
from veles_lite.znicz.compute.formula.producers import Producer, attribute, batch
from veles_lite.znicz.compute.padded_moments import PaddedMoments
from veles_lite.znicz.compute.rows import channels_of
from veles_lite.znicz.forward_base import store_rows
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["BatchNorm", "GDBatchNorm"]


@implementer(IOpenCLUnit, INumpyUnit)
class BatchNorm(Activated, BatchRows):
    """``activation((input - mean) / sqrt(variance + epsilon) * weights + bias)``, channel by channel.

    In training, mean and variance are those of the minibatch's valid rows over all processes, and move
    `running_mean` and `running_var` by the fraction `momentum`. The running statistics are used instead
    outside training, when `frozen`, and for a minibatch with one value per channel.
    """

    MAPPING = "batch_norm"
    STATE = ("running_mean", "running_var")
    TRAITS = inherited_traits(static=True)
    TRAINING_SETTINGS = ("momentum", "frozen")

    parts_: Array

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        momentum: float = 0.1,
        epsilon: float = 1e-5,
        frozen: bool = False,
        include_weights: bool = True,
        activation: str = "linear",
        alpha: float | None = None,
        beta: float | None = None,
        weights_filling: str = "constant",
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, weights_filling=weights_filling, **kwargs)
        require_number(self, "momentum", momentum, 0, 1)
        require_number(self, "epsilon", epsilon, above=True)
        self.momentum, self.epsilon, self.frozen = float(momentum), float(epsilon), frozen
        self.include_weights = include_weights
        self.activation = Activation.in_a_store(activation, alpha, beta)
        self.running_mean, self.running_var = Array(), Array()
        #: The mean, variance and 1 / deviation that the last run used, a row each.
        self.statistics = Array(shallow_pickle=True)
        #: How many values of a channel they were taken from; 0 if they are the running statistics.
        self.measured = 0

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        channels = channels_of(self.input)
        scale = 1 if self.weights_stddev is None else self.weights_stddev
        if self.include_weights:
            self.allocate_parameter("weights", (channels,), self.weights_filling, scale)
        self.allocate_bias(channels)
        self.allocate_parameter("running_mean", (channels,), "constant", 0)
        self.allocate_parameter("running_var", (channels,), "constant", 1)
        self.allocate("statistics", (3, channels), self.input.dtype)
        self.allocate_output()
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        wanted = {"weights": self.include_weights, "bias": self.include_bias}
        return inputs[0], {name: (inputs[0].channels,) for name in wanted if wanted[name]}

    def numpy_run(self) -> None:
        x = self._matrix(self.input)
        x = x[self._real_rows()] if self.input.lengths else x
        if self._learns and len(x):
            self._set_statistics(x.mean(0, np.float64), x.var(0, np.float64))
        count = self.measured = self._count_over_peers(len(x))
        if count:
            mean, variance, _ = self.statistics.mem
            news = (self.running_mean, mean), (self.running_var, variance * (count / (count - 1)))
            for running, new in news:
                running.assign(running.mem + self.momentum * (new - running.mem))
        else:
            self._set_statistics(self.running_mean.mem, self.running_var.mem)
        self._normalise()

    def ocl_init(self) -> None:
        self.measure_, self.merge_, self.normalise_ = self._kernels(
            False, "part_moments", "merge_moments", "normalise"
        )
        channels = channels_of(self.input)
        vectors = channels // self.device.lanes(self.input.dtype, channels)
        self.recall_ = self.get_kernel("recall_moments").spread(vectors)
        self._padded_ = self.input.lengths and PaddedMoments(self)

    def ocl_run(self) -> None:
        if self._padded_ and self._learns:
            self._learn_from_real_steps()
            return
        rows, statistics, running = self._valid_rows, self.statistics, (self.running_mean, self.running_var)
        is_done = self._learns and self._merge_goes_on and self.peers.size == 1 and rows > 1
        if self._learns and rows:
            parts, part_rows = self._parts(self.measure_, self.input)
            results = (self._unless_omitted(self.output), *running) if is_done else (None, None, None)
            onward = self.input, self.weights or None, self.bias or None, *results, self.momentum
            self.merge_(parts, statistics, self.epsilon, rows, part_rows, *onward * self._merge_goes_on)
        count = self.measured = self._count_over_peers(rows)
        if not count:
            self.recall_(*running, statistics, self.epsilon)
        if not is_done:
            self._normalise(count)

    def _learn_from_real_steps(self) -> None:
        """A process on its own leaves their number on the device, so `measured` counts the padding too."""
        samples, running = self.current_batch_size, (self.running_mean, self.running_var)
        is_alone = self.peers.size == 1
        self._padded_.measure(self.input, samples)
        self._padded_.merge(
            self.statistics, self.epsilon, samples, *running if is_alone else (None, None), self.momentum
        )
        self.measured = self._valid_rows if is_alone else self._count_over_peers(int(self._real_rows().sum()))
        if not self.measured:
            self.recall_(*running, self.statistics, self.epsilon)
        self._normalise(0 if is_alone else self.measured)

    def _normalise(self, count: int = 0) -> None:
        """By `statistics`. With their `count`, the kernel also moves the running ones."""
        if self.device.backend != "ocl":
            store_rows(self.output, self.activation.value(self._normalised()))
            return
        if (output := self._unless_omitted(self.output)) or count:
            layer = self.input, self.statistics, self.weights or None, self.bias or None, output
            running = self.running_mean, self.running_var
            self.normalise_(*layer, *running, self.momentum, np.int64(count), self._valid_rows)

    recompute = _normalise

    def producer_of(self, array: Array, fusion: Fusion) -> Producer | None:
        return self._stages(self)[-1].activated(self.activation).cleared_by(self)

    def sums_of(self, array: Array, fusion: Fusion) -> ChannelSums | None:
        return ChannelSums((), lambda: self._learns) if array is self.input else None

    def kept_for_backward(self) -> Collection[str]:
        return ("input",)

    def over_padding(self) -> Padding | None:
        return None if Value.of(self.input).axes == "NC" else STEPWISE

    def learns_through(self, activation: Settings) -> bool:
        return True

    def work(self) -> tuple[int, int]:
        return 0, (3 if self.measured else 2) * self.input.nbytes

    def as_scaling(self, node: Node) -> Scaling | None:
        if not (state := node.state):
            return None
        scale = self._scale(state.get("weights", 1), state["running_var"])
        return Scaling(scale, state.get("bias", 0) - state["running_mean"] * scale, self.activation.settings)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        y, scale = x.name, self._scale(self._gain, self.running_var.mem)
        for operator, values in (("Sub", self.running_mean.mem), ("Mul", scale), ("Add", self.bias.mem)):
            if values is not None:
                y = graph.node(operator, y, values[:, None, None] if x.is_planar else values)
        return self._activated(graph, x._replace(name=y))

    def _scale(self, weights: Any, variance: np.ndarray) -> np.ndarray:
        return weights / np.sqrt(variance.astype(np.float64) + self.epsilon)

    @property
    def _learns(self) -> bool:
        return bool(self.training) and not self.frozen

    def _set_statistics(self, mean: np.ndarray, variance: np.ndarray) -> None:
        self.statistics.assign([mean, variance, 1 / np.sqrt(variance + self.epsilon)])

    def _count_over_peers(self, rows: int) -> int:
        """Widen `statistics` from this process's `rows` to the whole minibatch, and give `measured`."""
        if not self._learns:
            return 0
        if self.peers.size > 1:
            own = (rows, *self.statistics.mem[:2].astype(np.float64))
            shares = [share for share in self.peers.gather(own) if share[0]]
            rows = sum(count for count, _, _ in shares)
            if rows:
                counts, means, variances = zip(*shares, strict=True)
                mean = np.average(means, 0, counts)
                self._set_statistics(mean, np.average(variances + (means - mean) ** 2, 0, counts))
        return rows if rows > 1 else 0


@implementer(IOpenCLUnit, INumpyUnit)
class GDBatchNorm(GradientDescentBase, BatchRows):
    """The gradients of `BatchNorm`. Those of scale and shift are this process's own part."""

    MAPPING = "batch_norm"
    TRAITS = inherited_traits(static=True)
    FORWARD_ATTRS = ("activation", "statistics", "measured")

    statistics: Array
    measured: int
    parts_: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: The gradients of the shift and of the scale, over all processes.
        self.sums = Array(shallow_pickle=True)
        self.demand(*self.FORWARD_ATTRS)

    def link_forward(self, forward: Any) -> Self:
        if forward.frozen:
            self.need_gradient_weights = False
        return super().link_forward(forward)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        if self.forward_unit is None and not self.weights:
            raise MissingAttributeError(
                f"{self} needs its layer's 'weights': link them, or use link_forward."
            )
        self.allocate("sums", (2, channels_of(self.input)), self.input.dtype)
        return None

    def numpy_run(self) -> None:
        mean, _, inverse = self.statistics.mem
        standard = (self._matrix(self.input) - mean) * inverse
        error = self._matrix(self.err_output) * self._slope()
        self.sums.assign([error.sum(0, np.float64), (error * standard).sum(0, np.float64)])
        for gradient, values in zip((self.gradient_bias, self.gradient_weights), self.sums.mem, strict=True):
            if gradient:
                gradient.assign(values)
        if not self.need_err_input:
            return
        count = self._real_rows().sum() if self._counts_padding else self.measured
        if self.measured and count > 1:
            self._sum_over_peers()
            of_shift, of_scale = self.sums.mem
            error = error - (of_shift + standard * of_scale) / int(count)
        store_rows(self.err_input, error * (inverse * self._gain))

    def ocl_init(self) -> None:
        self.gather_, self.merge_, self.propagate_ = self._kernels(
            True, "part_gradients", "merge_gradients", "input_gradient"
        )
        self._padded_ = self.input.lengths and PaddedMoments(self)

    def ocl_run(self) -> None:
        rows, count = self._valid_rows, self.measured
        layer = self.input, self.statistics, self.weights or None, self.bias or None, self.err_output
        is_done = self._needs_sums() and self._merge_goes_on and self.peers.size == 1 and not self._padded_
        if self._needs_sums():
            parts, part_rows = self._parts(self.gather_, *layer)
            gradients = self.gradient_weights or None, self.gradient_bias or None
            result = self._unless_omitted(self.err_input) if is_done and self.need_err_input else None
            onward = (*layer, result, self._share) * self._merge_goes_on
            self.merge_(parts, self.sums, *gradients, rows, part_rows, *onward)
        if is_done or not self.need_err_input:
            return
        if count and self._counts_padding:
            self._padded_.correct(self.sums, self.current_batch_size, count)
        elif count:
            self._sum_over_peers()
        if self._unless_omitted(self.err_input):
            self.propagate_(*layer, self.sums, self.err_input, self._share, rows)

    def work(self) -> tuple[int, int]:
        passes = 2 * bool(self.need_gradient_weights or self.measured) + 3 * self.need_err_input
        return 0, passes * self.input.nbytes

    @property
    def _share(self) -> float:
        """The part that one value has in its channel's statistics."""
        return 1 / self.measured if self.measured else 0.0

    @property
    def _counts_padding(self) -> bool:
        """Whether `measured` may."""
        return bool(self.input.lengths) and self.peers.size == 1

    def _needs_sums(self) -> bool:
        return bool(self.need_gradient_weights or (self.measured and self.need_err_input))

    def producer_of(self, array: Array, fusion: Fusion) -> Producer | None:
        standard, scale, normalised = self._stages(self.forward_unit)
        return Producer.of(
            self,
            "(errors * slope - share * (of_shift + standard * of_scale)) * scale",
            array.shape,
            errors=batch(self, "err_output"),
            slope=normalised.slope(Activation() if fusion.sums_read else self.activation),
            share=attribute(self, "_share"),
            of_shift=self._by_channel(self, "sums"),
            of_scale=self._by_channel(self, "sums", 1),
            standard=standard,
            scale=scale,
        ).cleared_by(self)

    def sums_of(self, array: Array, fusion: Fusion) -> ChannelSums | None:
        standard, _, normalised = self._stages(self.forward_unit)
        slope = normalised.slope(self.activation).cleared_by(self)
        return ChannelSums((slope, slope.times(standard))) if array is self.err_output else None

    def in_place_inputs(self, array: Array, fusion: Fusion) -> list[Array]:
        return [self.err_output]

    def _slope(self) -> np.ndarray:
        return self.activation.slope(y := self._normalised(), self.activation.value(y))

    def _sum_over_peers(self) -> None:
        if self.peers.size > 1:
            self.sums.map_write()
            self.peers.sum(self.sums.mem)
