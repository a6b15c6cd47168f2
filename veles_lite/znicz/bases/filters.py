"""The bases of dense, convolutional and transposed convolutional layers.

A convolution has three computations, which are called its *passes* (see `veles_lite.znicz.compute.product`):

- ``"forward"`` maps images to outputs.
- ``"transposed"`` maps outputs back to images. For an ordinary convolution, that gives the input's gradient.
- ``"gradient"`` gives the gradient of the weights.

Each layer runs one of the first two, and its gradient unit runs the two that remain. So a subclass only has
to describe itself as a convolution, by a `Geometry`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.error import MissingAttributeError
from veles_lite.memory import Array
from veles_lite.net.fusion import UNFUSED, ChannelSums, Fusible, Fusion
from veles_lite.net.layer import INPUT_PRECISIONS, Scaling, Shapes, inherited_traits
from veles_lite.net.node import Node
from veles_lite.net.onnx import Builder, with_rounding
from veles_lite.net.value import Value
from veles_lite.settings import one_of, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.bases.activated import Activated
from veles_lite.znicz.compute.formula.producers import Producer, batch_argument
from veles_lite.znicz.compute.product import depthwise_lines, passes
from veles_lite.znicz.compute.product.deltas import Deltas, ErrorScale, fused_deltas, rounded_errors
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.compute.product.spec import (
    ROUNDED_TYPES,
    Choice,
    PassSpec,
    require_float32_if_rounded,
    rounded,
)
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["FilterGradient", "FilterLayer"]


class PassRunner(AcceleratedUnit):
    """A unit that runs passes of a convolution, and chooses an algorithm for each.

    The algorithm decides the order of the sums, and so their rounding. The choices are therefore saved in
    snapshots, and a resumed run repeats them.
    """

    STATE: ClassVar[tuple[str, ...]] = ("kernel_choices",)

    algorithm: str = "auto"
    #: For each pass, the fields of its `Choice`, which is the algorithm with its block sizes.
    kernel_choices: dict[str, dict[str, Any]] = {}
    #: The kind of device that the choices were made for, "cpu" or "gpu".
    _profile_: str | None = None

    def pass_specs(self) -> list[PassSpec]:
        """Return the passes that the unit runs."""
        raise NotImplementedError

    def ocl_init(self) -> None:
        # After a fallback from a GPU to a CPU, the old choices would be slow, so they are made again.
        is_same_profile = self._profile_ in (None, self.device.profile)
        self._profile_ = self.device.profile
        self._choose_and_build(self.kernel_choices if is_same_profile else {})

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restore the state. The recorded choices are taken over only by a unit that runs on OpenCL."""
        current = self.kernel_choices
        super().set_state(state)
        recorded, self.kernel_choices = self.kernel_choices, current
        if recorded == current or not isinstance(recorded, dict):
            return
        if not self.is_initialized or self.device.backend != "ocl":
            return
        if self.awaits_plan_:  # The kernels are not built yet, and `ocl_init` will check the choices.
            self.kernel_choices = recorded
        elif current:
            self._choose_and_build(recorded)

    def _choose_and_build(self, recorded: Mapping[str, Any]) -> None:
        algorithm = self._required_algorithm()
        chosen = [
            (spec, passes.choose(spec, algorithm, recorded.get(spec.key))) for spec in self.pass_specs()
        ]
        self.kernel_choices = {spec.key: dataclasses.asdict(choice) for spec, choice in chosen}
        self._build(chosen)

    def _required_algorithm(self) -> str:
        return self.algorithm

    def _build(self, chosen: list[tuple[PassSpec, Choice]]) -> None:
        self._passes_ = {spec.key: passes.build(spec, choice) for spec, choice in chosen}


class _FilterUnit(PassRunner, Fusible):
    """What a filter layer and its gradient unit have in common."""

    input: Array
    weights: Array
    input_precision: str = "ieee"
    #: The convolution that the initialized layer amounts to.
    geometry_: Geometry

    @property
    def is_transposed(self) -> bool:
        """Whether the layer maps the convolution's outputs to its images, and not the other way round."""
        return False

    def can_inline(self, array: Array, producer: Producer, fusion: Fusion) -> bool:
        if array is self.input:
            shape = self.geometry_.input_shape
        elif array is getattr(self, "err_output", None):
            shape = self.geometry_.output_shape
        else:
            return False
        return self._can_use_line_kernels(fusion) and depthwise_lines.can_inline(producer, shape)

    def _can_use_line_kernels(self, fusion: Fusion) -> bool:
        """Return whether the layer suits the depthwise kernels that work on a line of pixels at a time.

        Only those kernels can compute a neighbour's formula or channel sums (see `veles_lite.net.fusion`).
        """
        if self.algorithm not in ("auto", "depthwise") or fusion.sums_read is not None:
            return False
        return depthwise_lines.has_line_kernels(self._spec("forward")) and bool(self.pass_specs())

    def _required_algorithm(self) -> str:
        # A fused depthwise layer must use the line kernels, whatever a snapshot or tuning has chosen.
        return "depthwise" if self.fusion_ and self._can_use_line_kernels(self.fusion_) else self.algorithm

    def _spec(self, kind: str, activation: Activation | None = None) -> PassSpec:
        """Return the description of the pass `kind`, from which its kernels are chosen and built."""
        precision, activation = self.input_precision, activation or Activation()
        return PassSpec(
            self, kind, self.geometry_, self.input.dtype, precision, activation, weights=self.weights
        )

    def _round_operand(self, values: np.ndarray) -> np.ndarray:
        """Return an operand with the rounding that `input_precision` asks for."""
        return rounded(values, self.input_precision)

    def _output_shape(self) -> tuple[int, ...]:
        """Return the shape of the layer's output as NHWC images."""
        return self.geometry_.input_shape if self.is_transposed else self.geometry_.output_shape


class FilterLayer(Activated, _FilterUnit):
    """The base of dense and convolutional layers: ``activation(weights applied to input + bias)``.

    A subclass implements `geometry_for`, and `output_for` unless its output is NHWC images.
    """

    TRAITS = inherited_traits(static=True)

    #: What `Net.with_input_precision` may set.
    INPUT_PRECISIONS = INPUT_PRECISIONS

    input_precision: str = setting(
        "ieee",
        'How exact the operands are: "fast" is at least as exact as "bfloat16". Sums are always float32.',
        one_of(*INPUT_PRECISIONS, "tf32"),
    )
    algorithm: str = setting(
        "auto",
        "The algorithm that the OpenCL kernels must use; by default the fastest is estimated.",
        one_of("auto", *passes.ALGORITHMS),
        stored=False,
    )

    def geometry_for(self, *inputs: Value) -> Geometry:
        """Return the convolution that the layer amounts to for these inputs."""
        raise NotImplementedError

    def output_for(self, g: Geometry, *inputs: Value) -> Value:
        """Return the layer's output for these inputs, whose geometry is `g`."""
        return inputs[0].with_samples((g.input_shape if self.is_transposed else g.output_shape)[1:])

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        g = self.geometry_for(*inputs).checked(self)
        bias = {"bias": (g.channels if self.is_transposed else g.filters,)} if self.include_bias else {}
        return self.output_for(g, *inputs), {"weights": g.weights_shape, **bias}

    def can_initialize(self) -> bool:
        """Return False while the layer waits for weights that it shares with another layer."""
        return "weights" not in self.data_links or bool(self.weights)

    def allocate_arrays(self, shapes: Shapes) -> None:
        require_float32_if_rounded(self, self.input_precision, self.input.dtype)
        g = self.geometry_ = self.geometry_for(*map(Value.of, self.input_arrays()))
        fan_in, fan_out = g.depth, g.taps * g.group_filters
        if self.is_transposed:
            fan_in, fan_out = fan_out, fan_in
        self.allocate_weights(shapes["weights"], fan_in, fan_out, rectified=self.activation.name == "relu")
        self.allocate_bias(self._output_shape()[-1])

    def numpy_run(self) -> None:
        self.output.assign(self._numpy_result().reshape(self.output.shape))

    def ocl_run(self) -> None:
        self._launch_into(self.output)

    def work(self) -> tuple[int, int]:
        return self.geometry_.flops, self.input.nbytes + self.weights.nbytes + self.output.nbytes

    def pass_specs(self) -> list[PassSpec]:
        residual = self.fusion_ and self.fusion_.residual
        spec = self._spec(self._kind, residual.activation if residual else self.activation)
        # Only a layer that never trains may keep its packed filters between runs. In a workflow that trains,
        # `training` is a Bool that is linked to the loader, and so is not the plain False.
        return [dataclasses.replace(spec, keeps_packed_weights=self.training is False)]

    def can_sum(self, array: Array, sums: ChannelSums, fusion: Fusion) -> bool:
        """The line kernels can compute the sums of the forward pass, which are those without factors."""
        return not sums.factors and self._can_use_line_kernels(fusion)

    def can_add_residual(self, array: Array) -> bool:
        # The kernel adds before it applies an activation, so the layer must not have one of its own.
        is_plain = self.activation.is_linear and not self.TRAITS.gives_probabilities
        return is_plain and passes.takes_addend(self._spec(self._kind), self.algorithm)

    def with_scaling(self, node: Node, scaling: Scaling) -> Node | None:
        # Scaled weights would round differently, so a layer that rounds them takes no scaling.
        if self.input_precision in ROUNDED_TYPES or not node.state:
            return None
        weights, (scale, shift, activation) = node.state["weights"], scaling
        factors = scale if self.is_transposed else scale[:, None]
        state = {
            "weights": np.multiply(weights, factors, out=np.empty_like(weights)),
            "bias": (node.state.get("bias", 0) * scale + shift).astype(weights.dtype),
        }
        shapes = {name: values.shape for name, values in state.items()}
        scaled = node.changed(
            settings={**node.settings, "include_bias": True}, state=state, parameters=shapes
        )
        return self.with_activation(scaled, activation)

    @property
    def _kind(self) -> str:
        """The pass that computes `output`."""
        return "transposed" if self.is_transposed else "forward"

    def _numpy_result(self) -> np.ndarray:
        operands = self._round_operand(self.input.mem), self._round_operand(self.weights.mem)
        sums = self.geometry_.numpy_pass(self._kind, *operands)
        if self.bias:
            sums += self.bias.mem
        return self.activation.value(sums)

    def _launch_into(self, result: Array) -> None:
        """Launch the pass into `result`, or into the total of a residual sum that is fused into the layer."""
        launch = self._passes_[self._kind]
        if residual := self.fusion_ and self.fusion_.residual:
            launch(self.input, self.weights, self.bias or None, residual.total, residual.addend)
        else:
            launch(self.input, self.weights, self.bias or None, result)

    def _onnx_operands(self, graph: Builder, x: str) -> tuple[str, np.ndarray, list[np.ndarray]]:
        """Return the input and the weights as the layer rounds them, and a list with its bias, if any."""
        x = with_rounding(graph, x, self.input_precision)
        return x, self._round_operand(self.weights.mem), [self.bias.mem] if self.bias else []


class FilterGradient(GradientDescentBase, _FilterUnit):
    """The base of the gradient units of dense and convolutional layers.

    A subclass implements `linked_geometry`.
    """

    TRAITS = inherited_traits(static=True)
    #: The name of the layer's activation function, for a unit that has no layer to take it from.
    ACTIVATION: ClassVar[str] = "linear"

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.activation = Activation(self.ACTIVATION)
        self.weights = None  # type: ignore[assignment]
        self.demand("weights")

    def linked_geometry(self) -> Geometry:
        """Return the convolution that the layer amounts to, from the linked arrays and settings."""
        raise NotImplementedError

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        # A unit that was linked by hand still takes its settings from the layer whose arrays it shares.
        link = self.data_links.get("output") or self.data_links.get("weights")
        if link is not None and isinstance(link.source, FilterLayer):
            self.link_settings(link.source)
        if super().initialize(device=device, **kwargs):
            return True
        self.activation.require(self.activation.has_slope_from_output)
        self.geometry_ = self.linked_geometry().checked(self)
        self.require_size("err_output", self._output_shape())
        self.require_size("weights", self.geometry_.weights_shape)
        if not (self.activation.is_linear or self.output):
            raise MissingAttributeError(f"{self} needs 'output' for its activation: link it with link_attrs.")
        return None

    def numpy_run(self) -> None:
        # The deltas are the gradient before the activation. They are 0 in the spare rows of a short batch.
        g, deltas = self.geometry_, self.err_output.mem.reshape(self._output_shape())
        if not self.activation.is_linear:
            deltas = deltas * self.activation.slope(None, self.output.mem.reshape(deltas.shape))
        if self.current_batch_size < len(deltas):
            deltas = deltas.copy()
            deltas[self.current_batch_size :] = 0
        errors = rounded_errors(deltas) if self.input_precision == "float16" else self._round_operand(deltas)
        if self.need_err_input:
            weights = self._round_operand(self.weights.mem)
            self.err_input.assign(g.numpy_pass(self._kind, errors, weights).reshape(self.input.shape))
        if self.need_gradient_weights:
            x = self._round_operand(self.input.mem)
            operands = (errors, x) if self.is_transposed else (x, errors)
            self.gradient_weights.assign(g.numpy_pass("gradient", *operands).reshape(self.weights.shape))
            if self.bias:
                self.gradient_bias.assign(deltas.reshape(-1, deltas.shape[-1]).sum(axis=0))

    def ocl_run(self) -> None:
        gradient_bias = self.gradient_bias if self.need_gradient_weights and self.bias else None
        if self._lines_ is not None:
            self._run_line_kernel(self._lines_, gradient_bias)
            return
        # Without an activation `output` need not be linked. Its values then do not matter.
        output = self.output or self.err_output
        # This multiplies by the activation's derivative, and sums the result into the bias's gradient.
        deltas = self._deltas_(self.err_output, output, self.current_batch_size, gradient_bias)
        if self._error_scale_:  # Small gradients would underflow in float16, so they are scaled up meanwhile.
            deltas = self._error_scale_.apply(deltas)
        if self.need_gradient_weights:
            operands = (deltas, self.input) if self.is_transposed else (self.input, deltas)
            self._passes_["gradient"](*operands, self.gradient_weights)
        if self.need_err_input:
            self._passes_[self._kind](deltas, self.weights, None, self.err_input)
        if self._error_scale_:
            self._error_scale_.undo(self._result_arrays())

    def work(self) -> tuple[int, int]:
        count = len(self._needed_passes())
        nbytes = self.input.nbytes + self.weights.nbytes + self.err_output.nbytes
        return count * self.geometry_.flops, count * nbytes

    def pass_specs(self) -> list[PassSpec]:
        return [self._spec(kind) for kind in self._needed_passes()]

    def sums_of(self, array: Array, fusion: Fusion) -> ChannelSums | None:
        """Let the writer of `err_output` multiply it by the activation's slope, and sum it for the bias."""
        if array is not self.err_output or array.shape[-1] != self._output_shape()[-1]:
            return None
        if self._can_use_line_kernels(fusion) or self.input_precision == "float16":
            return None
        if self.activation.is_linear and not (self.need_gradient_weights and self.bias):
            return None
        y = Producer.of(self, "y", array.shape, y=batch_argument(self, "output", array.shape))
        return ChannelSums([y.slope(self.activation, y).cleared_by(self)])

    def can_sum(self, array: Array, sums: ChannelSums, fusion: Fusion) -> bool:
        """The line kernels can compute the sums of the backward pass, if they can inline each factor."""
        fits = all(depthwise_lines.can_inline(factor, self.geometry_.input_shape) for factor in sums.factors)
        return bool(sums.factors) and fits and self._can_use_line_kernels(fusion)

    @property
    def _kind(self) -> str:
        """The pass that computes `err_input`."""
        return "forward" if self.is_transposed else "transposed"

    def _needed_passes(self) -> list[str]:
        needed = {"gradient": self.need_gradient_weights, self._kind: self.need_err_input}
        return [kind for kind in needed if needed[kind]]

    def _result_arrays(self) -> list[Array]:
        """Return the Arrays that the passes write."""
        return [
            self.gradient_weights if kind == "gradient" else self.err_input for kind in self._needed_passes()
        ]

    def _build(self, chosen: list[tuple[PassSpec, Choice]]) -> None:
        fusion, spec = self.fusion_ or UNFUSED, self._spec("gradient", self.activation)
        self._lines_: depthwise_lines.LinesBackward | None = None
        is_depthwise = all(choice.algorithm == "depthwise" for _, choice in chosen)
        if is_depthwise and self._can_use_line_kernels(fusion):  # One kernel then gives all the gradients.
            self._lines_ = depthwise_lines.LinesBackward(spec, fusion)
            return
        super()._build(chosen)
        if fusion.sums_read is None:
            self._deltas_: Callable[..., Array] = Deltas(spec, self._output_shape())
        else:
            self._deltas_ = fused_deltas(spec, fusion.sums_read)
        self._error_scale_ = (
            ErrorScale(spec, self._output_shape(), self._result_arrays()) if spec.rounds_to_float16 else None
        )

    def _run_line_kernel(self, kernel: depthwise_lines.LinesBackward, gradient_bias: Array | None) -> None:
        operands = {
            "input": self.input,
            "weights": self.weights,
            "output": self.output,
            "err_output": self.err_output,
        }
        err_input = self.err_input if self.need_err_input else None
        gradient_weights = self.gradient_weights if self.need_gradient_weights else None
        kernel(operands, self.current_batch_size, err_input, gradient_weights, gradient_bias)
