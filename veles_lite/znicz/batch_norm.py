"""Batch normalisation (Ioffe and Szegedy, 2015), with PyTorch's conventions.

``compute/batch_norm.py`` builds the kernels, in three stages for each direction: ``sum_parts`` gives partial
sums, ``merge`` adds them up, and ``finish`` writes the result. The methods ``producer_of`` and ``sums_of``
let a neighbouring layer take over the last and the first stage (see `veles_lite.net.fusion`).
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np

from veles_lite.backends import Device
from veles_lite.engine.lengths import unpadded_mask
from veles_lite.error import MissingAttributeError
from veles_lite.memory import Array
from veles_lite.net.fusion import UNFUSED, ChannelSums, Fusible, Fusion
from veles_lite.net.layer import STEPWISE, Padding, Scaling, Settings, Shapes, inherited_traits
from veles_lite.net.node import Node
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.settings import boolean, number, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.bases.activated import Activated
from veles_lite.znicz.compute.batch_norm import BatchNormKernels, PaddedKernels
from veles_lite.znicz.compute.formula.producers import Argument, Producer, attribute_argument, batch_argument
from veles_lite.znicz.compute.rows import channels_of
from veles_lite.znicz.forward_base import store_rows
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["BatchNorm", "GDBatchNorm"]


class _BatchNormUnit(Fusible):
    """What both units share. They see the input as a matrix, with a row for each pixel, step or sample."""

    input: Array
    weights: Array
    bias: Array
    statistics: Array
    current_batch_size: Any

    @property
    def _valid_rows(self) -> int:
        """The number of rows that belong to the samples of the present minibatch."""
        return self.current_batch_size * (self.input.sample_size // self.statistics.shape[1])

    @property
    def _weights_or_one(self) -> np.ndarray | int:
        return self.weights.mem if self.weights else 1

    def _matrix(self, array: Array) -> np.ndarray:
        """Return the valid rows of `array`."""
        return array.mem.reshape(-1, self.statistics.shape[1])[: self._valid_rows]

    def _non_padding_rows(self) -> np.ndarray:
        """Return a mask of the valid rows, which is False in the padding of sequences."""
        steps = unpadded_mask(self.input.lengths.values[: self.current_batch_size], self.input.shape[1])
        return steps.repeat(self.input.sample_size // (self.input.shape[1] * self.statistics.shape[1]))

    def _before_activation(self) -> np.ndarray:
        """Return the valid rows of the layer's output before its activation."""
        mean, _, inverse_std = self.statistics.mem
        y = (self._matrix(self.input) - mean) * (inverse_std * self._weights_or_one)
        return y + self.bias.mem if self.bias else y

    def _unless_omitted(self, array: Array) -> Array | None:
        """Return `array`, or None if its readers compute it themselves, so that it need not be written."""
        return None if self.fusion_ and array in self.fusion_.omitted else array


class BatchNorm(Activated, _BatchNormUnit):
    """Batch normalisation of the channel axis, like ``torch.nn.BatchNorm1d`` and ``BatchNorm2d``.

    It computes ``activation((input - mean) / sqrt(variance + epsilon) * weights + bias)``. In training, the
    mean and the variance are those of the minibatch over all processes, without any padding. `running_mean`
    and `running_var` follow them, and take their place outside training, in a `frozen` layer, and for a
    minibatch that has only one value for each channel.
    """

    MAPPING = "batch_norm"
    STATE = ("running_mean", "running_var")
    TRAITS = inherited_traits(static=True)

    momentum: float = setting(
        0.1, "The weight of each minibatch in the running statistics.", number(0, 1), may_change=True
    )
    epsilon: float = setting(1e-5, "The number that is added to the variance.", number(0, above=True))
    frozen: bool = setting(
        False,
        "Whether the layer keeps its parameters fixed, and uses its running statistics even in training.",
        boolean,
        may_change=True,
    )
    include_weights: bool = setting(True, "Whether the layer has a learned scale for each channel.", boolean)
    weights_filling = "constant"

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.running_mean, self.running_var = Array(), Array()
        #: What the last run normalised by, in three rows: the mean, the variance and 1 / standard deviation.
        self.statistics = Array(shallow_pickle=True)
        #: How many values of each channel `statistics` was measured on, or 0 for the running statistics.
        self.measured = 0

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        included = {"weights": self.include_weights, "bias": self.include_bias}
        return inputs[0], {name: (inputs[0].channels,) for name in included if included[name]}

    def allocate_arrays(self, shapes: Shapes) -> None:
        channels = channels_of(self.input)
        if self.include_weights:
            scale = 1 if self.weights_stddev is None else self.weights_stddev
            self.allocate_parameter("weights", (channels,), self.weights_filling, scale)
        self.allocate_bias(channels)
        self.allocate_parameter("running_mean", (channels,), "constant", 0)
        self.allocate_parameter("running_var", (channels,), "constant", 1)
        self.allocate("statistics", (3, channels), self.input.dtype)

    def numpy_run(self) -> None:
        self.measured = 0
        if self._uses_batch_statistics:
            x = self._matrix(self.input)
            x = x[self._non_padding_rows()] if self.input.lengths else x
            if len(x):
                self._set_statistics(x.mean(0, np.float64), x.var(0, np.float64))
            self.measured = self._merge_over_processes(len(x))
        if count := self.measured:
            mean, variance, _ = self.statistics.mem
            unbiased = variance * (count / (count - 1))
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                running.assign(running.mem + self.momentum * (new - running.mem))
        else:
            self._set_statistics(self.running_mean.mem, self.running_var.mem)
        self.recompute()

    def ocl_init(self) -> None:
        given = (self.fusion_ or UNFUSED).sums_read  # The layer before may have computed the sums.
        kernels = self._kernels_ = BatchNormKernels(
            self, self.input, self.activation, given, is_backward=False
        )
        self._load_running_ = kernels.program.kernel("recall_moments").spread(kernels.vectors)
        self._padded_ = self.input.lengths and PaddedKernels(self, self.input)

    def ocl_run(self) -> None:
        rows = self._valid_rows
        if not self._uses_batch_statistics:
            self._normalise_by(measured=0, rows=rows)
        elif self._padded_:
            self._run_padded(rows)
        elif self._kernels_.merge_can_finish and self.peers.size == 1 and rows > 1:
            # No statistics of other processes are needed, so a GPU's merging launch can write the output too.
            self._compute_statistics(
                rows, self._unless_omitted(self.output), self.running_mean, self.running_var
            )
            self.measured = rows
        else:
            if rows:
                self._compute_statistics(rows)
            self._normalise_by(self._merge_over_processes(rows), rows)

    def recompute(self) -> None:
        """Write the output from the statistics of the last run."""
        if self.device.backend == "ocl":
            self._write_output(self._valid_rows)
        else:
            store_rows(self.output, self.activation.value(self._before_activation()))

    def work(self) -> tuple[int, int]:
        # The input is read and the output written. Measuring the statistics reads the input once more.
        return 0, (3 if self.measured else 2) * self.input.nbytes

    def producer_of(self, array: Array, fusion: Fusion) -> Producer | None:
        return _formulas_for_fusion(self).normalised.activated(self.activation).cleared_by(self)

    def sums_of(self, array: Array, fusion: Fusion) -> ChannelSums | None:
        if array is not self.input:
            return None
        return ChannelSums(factors=(), is_wanted=lambda: self._uses_batch_statistics)

    def kept_for_backward(self) -> Collection[str]:
        return ("input",)  # The gradient unit computes the output again, which is cheaper than reading it.

    def learns_through(self, activation: Settings) -> bool:
        return True  # The gradient unit recomputes the value before the activation, so any function will do.

    def over_padding(self) -> Padding | None:
        return None if Value.of(self.input).axes == "NC" else STEPWISE

    def as_scaling(self, node: Node) -> Scaling | None:
        if not (state := node.state):
            return None
        scale = self._scale(state.get("weights", 1), state["running_var"])
        return Scaling(scale, state.get("bias", 0) - state["running_mean"] * scale, self.activation.settings)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        y, scale = x.name, self._scale(self._weights_or_one, self.running_var.mem)
        for operator, values in (("Sub", self.running_mean.mem), ("Mul", scale), ("Add", self.bias.mem)):
            if values is not None:
                y = graph.node(operator, y, values[:, None, None] if x.is_planar else values)
        return self._onnx_activation(graph, x._replace(name=y))

    @property
    def _uses_batch_statistics(self) -> bool:
        """Whether this run takes its statistics from the minibatch."""
        return bool(self.training) and not self.frozen

    def _scale(self, weights: np.ndarray | int, variance: np.ndarray) -> np.ndarray:
        return weights / np.sqrt(variance.astype(np.float64) + self.epsilon)

    def _set_statistics(self, mean: np.ndarray, variance: np.ndarray) -> None:
        self.statistics.assign([mean, variance, 1 / np.sqrt(variance + self.epsilon)])

    def _merge_over_processes(self, rows: int) -> int:
        """Turn the `statistics` of this process's `rows` into those of all processes of a data-parallel run.

        Return the number of rows in all processes, or 0 if they are too few to have a variance.
        """
        if self.peers.size > 1:
            own = (rows, *self.statistics.mem[:2].astype(np.float64))
            measured = [(count, mean, variance) for count, mean, variance in self.peers.gather(own) if count]
            rows = sum(count for count, _, _ in measured)
            if rows:
                counts, means, variances = zip(*measured, strict=True)
                mean = np.average(means, 0, counts)
                # The joint variance is the mean of the variances plus the variance of the means.
                self._set_statistics(mean, np.average(variances + (means - mean) ** 2, 0, counts))
        return rows if rows > 1 else 0

    def _compute_statistics(
        self,
        rows: int,
        output: Array | None = None,
        running_mean: Array | None = None,
        running_var: Array | None = None,
    ) -> None:
        """Compute `statistics` from this process's `rows`.

        On a GPU, the same launch also writes `output` and updates the running statistics, if those are given.
        """
        kernels = self._kernels_
        parts, part_rows = kernels.sum_parts(rows, self.input)
        arguments = parts, self.statistics, self.epsilon, rows, part_rows
        if kernels.merge_can_finish:
            layer = self.input, self.weights or None, self.bias or None
            kernels.merge(*arguments, *layer, output, running_mean, running_var, self.momentum)
        else:
            kernels.merge(*arguments)

    def _run_padded(self, rows: int) -> None:
        """Normalise padded sequences by the statistics of their real steps."""
        samples, padded = self.current_batch_size, self._padded_
        padded.measure(self.input, samples)
        if self.peers.size > 1:
            # The running statistics are left out here, and updated once all processes are counted.
            padded.merge(self.statistics, self.epsilon, samples, None, None, self.momentum)
            self._normalise_by(self._merge_over_processes(int(self._non_padding_rows().sum())), rows)
            return
        # Only the device knows how many steps are real, so its kernel updates the running statistics, and
        # `measured` counts the padding too. The gradient unit corrects for that.
        padded.merge(
            self.statistics, self.epsilon, samples, self.running_mean, self.running_var, self.momentum
        )
        self.measured = rows
        if not rows:
            self._load_running_(self.running_mean, self.running_var, self.statistics, self.epsilon)
        self._write_output(rows)

    def _normalise_by(self, measured: int, rows: int) -> None:
        """Normalise by the statistics of `measured` values, or by the running statistics if that is 0."""
        self.measured = measured
        if not measured:
            self._load_running_(self.running_mean, self.running_var, self.statistics, self.epsilon)
        self._write_output(rows, measured)

    def _write_output(self, rows: int, measured: int = 0) -> None:
        """Write the output. Unless the count `measured` is 0, also update the running statistics."""
        if (output := self._unless_omitted(self.output)) or measured:
            layer = self.input, self.statistics, self.weights or None, self.bias or None
            running = self.running_mean, self.running_var, self.momentum
            self._kernels_.finish(*layer, output, *running, np.int64(measured), rows)


class GDBatchNorm(GradientDescentBase, _BatchNormUnit):
    """The gradient unit of `BatchNorm`.

    With several processes, the gradient at the input accounts for all their samples. Those of the weights and
    the bias cover this process's samples only, as in any other layer.
    """

    MAPPING = "batch_norm"
    TRAITS = inherited_traits(static=True)

    forward_unit: BatchNorm
    activation: Activation
    measured: int

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: The gradients of the bias and of the weights over all processes, in two rows.
        self.sums = Array(shallow_pickle=True)
        self.demand("activation", "statistics", "measured")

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
        mean, _, inverse_std = self.statistics.mem
        standard, y = (self._matrix(self.input) - mean) * inverse_std, self._before_activation()
        error = self._matrix(self.err_output) * self.activation.slope(y, self.activation.value(y))
        self.sums.assign([error.sum(0, np.float64), (error * standard).sum(0, np.float64)])
        for gradient, values in zip((self.gradient_bias, self.gradient_weights), self.sums.mem, strict=True):
            if gradient:
                gradient.assign(values)
        if not self.need_err_input:
            return
        count = self._non_padding_rows().sum() if self._may_count_padding else self.measured
        if self.measured and count > 1:  # The statistics depend on the input too.
            self._sum_over_processes()
            bias_gradient, weights_gradient = self.sums.mem
            error = error - (bias_gradient + standard * weights_gradient) / int(count)
        store_rows(self.err_input, error * (inverse_std * self._weights_or_one))

    def ocl_init(self) -> None:
        fusion = self.fusion_ or UNFUSED
        activation = self._remaining_activation(fusion)
        self._kernels_ = BatchNormKernels(self, self.input, activation, fusion.sums_read, is_backward=True)
        self._padded_ = self.input.lengths and PaddedKernels(self, self.input)

    def ocl_run(self) -> None:
        rows = self._valid_rows
        operands = self.input, self.statistics, self.weights or None, self.bias or None, self.err_output
        err_input = self._unless_omitted(self.err_input) if self.need_err_input else None
        # The input's gradient needs the sums only if the statistics depend on the input.
        err_input_needs_sums = self.need_err_input and self.measured
        if self.need_gradient_weights or err_input_needs_sums:
            if self._kernels_.merge_can_finish and self.peers.size == 1 and not self._padded_:
                self._compute_sums(rows, operands, err_input)  # One launch finishes the whole pass.
                return
            self._compute_sums(rows, operands)
        if err_input_needs_sums:
            self._complete_sums()
        if err_input is not None:
            self._kernels_.finish(*operands, self.sums, err_input, self._inverse_count, rows)

    def work(self) -> tuple[int, int]:
        # The sums read `input` and `err_output`. The input's gradient reads both, and writes `err_input`.
        for_sums = 2 if self.need_gradient_weights or self.measured else 0
        for_input = 3 if self.need_err_input else 0
        return 0, (for_sums + for_input) * self.input.nbytes

    def producer_of(self, array: Array, fusion: Fusion) -> Producer | None:
        """Return `err_input` as a formula.

        ``of_shift`` and ``of_scale`` are the two rows of `sums`, and ``share`` is `_inverse_count`.
        """
        standard, scale, normalised = _formulas_for_fusion(self.forward_unit)
        return Producer.of(
            self,
            "(errors * slope - share * (of_shift + standard * of_scale)) * scale",
            array.shape,
            errors=batch_argument(self, "err_output"),
            slope=normalised.slope(self._remaining_activation(fusion)),
            share=attribute_argument(self, "_inverse_count"),
            of_shift=_by_channel(self, "sums"),
            of_scale=_by_channel(self, "sums", row=1),
            standard=standard,
            scale=scale,
        ).cleared_by(self)

    def sums_of(self, array: Array, fusion: Fusion) -> ChannelSums | None:
        standard, _, normalised = _formulas_for_fusion(self.forward_unit)
        slope = normalised.slope(self.activation).cleared_by(self)
        return ChannelSums((slope, slope.times(standard))) if array is self.err_output else None

    def in_place_inputs(self, array: Array, fusion: Fusion) -> list[Array]:
        return [self.err_output]

    @property
    def _inverse_count(self) -> float:
        """One over the number of values behind a channel's statistics, or 0 for the running statistics."""
        return 1 / self.measured if self.measured else 0.0

    @property
    def _may_count_padding(self) -> bool:
        """Whether the layer's `measured` may include padding, as it does on a device in a single process."""
        return bool(self.input.lengths) and self.peers.size == 1

    def _remaining_activation(self, fusion: Fusion) -> Activation:
        """Return the activation whose derivative is still to be applied to `err_output`.

        That is the identity if a fused neighbour provides the sums, since it has applied the derivative too.
        """
        return Activation() if fusion.sums_read else self.activation

    def _compute_sums(
        self, rows: int, operands: tuple[Array | None, ...], err_input: Array | None = None
    ) -> None:
        """Write `sums` and the parameters' gradients. On a GPU, the launch can also write `err_input`."""
        kernels = self._kernels_
        parts, part_rows = kernels.sum_parts(rows, *operands)
        arguments = (
            parts,
            self.sums,
            self.gradient_weights or None,
            self.gradient_bias or None,
            rows,
            part_rows,
        )
        if kernels.merge_can_finish:
            kernels.merge(*arguments, *operands, err_input, self._inverse_count)
        else:
            kernels.merge(*arguments)

    def _complete_sums(self) -> None:
        """Make `sums` match `measured`, which may count padding or the rows of other processes."""
        if self._may_count_padding:
            self._padded_.correct(self.sums, self.current_batch_size, self.measured)
        else:
            self._sum_over_processes()

    def _sum_over_processes(self) -> None:
        if self.peers.size > 1:
            self.sums.map_write()
            self.peers.sum(self.sums.mem)


class _Formulas(NamedTuple):
    """A layer's intermediate values as formulas, which a fused neighbour computes instead of loading them."""

    #: The input with a mean of 0 and a variance of 1.
    standard: Producer
    #: The weights divided by the standard deviation.
    scale: Producer
    #: The output before the activation.
    normalised: Producer


def _formulas_for_fusion(layer: BatchNorm) -> _Formulas:
    arguments = {
        "mean": _by_channel(layer, "statistics"),
        "inverse": _by_channel(layer, "statistics", row=2),  # This row is 1 / standard deviation.
        "weights": _by_channel(layer, "weights"),
        "bias": _by_channel(layer, "bias"),
        "x": batch_argument(layer, "input"),
    }
    scale = "(inverse * weights)" if layer.weights else "inverse"
    normalised = f"(x - mean) * {scale} + bias" if layer.bias else f"(x - mean) * {scale}"
    texts = "(x - mean) * inverse", scale, normalised
    return _Formulas(*(Producer.of(layer, text, layer.input.shape, **arguments) for text in texts))


def _by_channel(unit: _BatchNormUnit, name: str, row: int = 0) -> Argument:
    """Return one row of the unit's Array `name` as a formula's argument, with a value for each channel."""
    channels = channels_of(unit.input)
    return attribute_argument(unit, name, (*[1] * (unit.input.ndim - 1), channels), row * channels)
