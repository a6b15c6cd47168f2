"""What dense, convolutional and transposed layers share: each is one pass of a convolution."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import AcceleratedUnit, INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError, MissingAttributeError
from veles_lite.memory import Array
from veles_lite.net.fusion import UNFUSED, ChannelSums, Fusible, Fusion
from veles_lite.net.layer import Scaling, Shapes, inherited_traits
from veles_lite.net.node import Node
from veles_lite.net.onnx import FLOAT, FLOAT16, Builder
from veles_lite.net.value import Value
from veles_lite.support.spelling import nearest_hint
from veles_lite.workflow import Workflow
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.bases.activated import Activated
from veles_lite.znicz.compute.formula.producers import Producer, batch
from veles_lite.znicz.compute.product import depthwise, depthwise_lines, passes, reference
from veles_lite.znicz.compute.product.candidates import ALGORITHMS
from veles_lite.znicz.compute.product.deltas import Deltas, given_deltas
from veles_lite.znicz.compute.product.error_scale import ErrorScale, rounded_errors
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.compute.product.stages import Choice, Task
from veles_lite.znicz.gradient_base import GradientDescentBase

_PRECISIONS = ("ieee", "tf32", "float16")


class PassRunner(AcceleratedUnit, Fusible):
    """A unit that runs passes of convolutions, and keeps in its state how it computes them."""

    STATE: ClassVar[tuple[str, ...]] = ("kernel_choices",)
    ACTIVATION: ClassVar[str] = "linear"

    input: Array
    algorithm = "auto"
    input_precision = "ieee"
    #: Whether the layer runs from the geometry's outputs to its images.
    is_transposed = False
    kernel_choices: dict[str, dict[str, Any]] = {}
    _geometry_: Geometry
    #: The kernel profile that the unit was last initialized for.
    _profile_: str | None = None

    def _tasks(self) -> list[Task]:
        """The passes that the unit runs."""
        raise NotImplementedError

    def ocl_init(self) -> None:
        # What was chosen for a GPU would be slow on the CPU that takes over from it.
        is_same_profile = self._profile_ in (None, self.device.profile)
        self._profile_ = self.device.profile
        self._build_passes(self.kernel_choices if is_same_profile else {})

    def set_state(self, state: Mapping[str, Any]) -> None:
        current = self.kernel_choices
        super().set_state(state)
        recorded, self.kernel_choices = self.kernel_choices, current
        if recorded != current and isinstance(recorded, dict) and self.is_initialized and current:
            self._build_passes(recorded)

    def _build_passes(self, recorded: Mapping[str, Any]) -> None:
        algorithm = "depthwise" if self.fusion_ and self._can_go_by_lines(self.fusion_) else self.algorithm
        chosen = [(task, passes.choose(task, algorithm, recorded.get(task.key))) for task in self._tasks()]
        self.kernel_choices = {task.key: dataclasses.asdict(choice) for task, choice in chosen}
        self._passes_ = self._built(chosen)

    def _built(self, chosen: list[tuple[Task, Choice]]) -> dict[str, Callable[..., None]]:
        return {task.key: passes.build(task, choice) for task, choice in chosen}

    @property
    def _by_lines(self) -> bool:
        algorithms = {choice["algorithm"] for choice in self.kernel_choices.values()}
        return algorithms == {"depthwise"} and self._can_go_by_lines(self.fusion_ or UNFUSED)

    def _can_go_by_lines(self, fusion: Fusion) -> bool:
        """Whether the layer is depthwise and fits the kernel that goes line by line, which alone can fuse."""
        g, is_allowed = self._geometry_, self.algorithm in ("auto", "depthwise")
        if not (is_allowed and g.groups > 1 and depthwise.applies(g) and self._tasks()):
            return False
        return fusion.sums_read is None and depthwise_lines.applies(self._task("forward"))

    def can_inline(self, array: Array, producer: Producer, fusion: Fusion) -> bool:
        g, errors = self._geometry_, getattr(self, "err_output", None)
        shape = g.input_shape if array is self.input else g.output_shape if array is errors else ()
        return self._can_go_by_lines(fusion) and depthwise_lines.can_compute(producer, shape)

    def can_sum(self, array: Array, sums: ChannelSums, fusion: Fusion) -> bool:
        is_backward, shape = array is not getattr(self, "output", None), self._geometry_.input_shape
        fits = all(depthwise_lines.can_compute(factor, shape) for factor in sums.factors)
        return self._can_go_by_lines(fusion) and fits and is_backward == bool(sums.factors)

    def _task(self, kind: str, activation: Activation | None = None) -> Task:
        halves = self.input_precision == "float16"
        return Task(self, kind, self._geometry_, self.input.dtype, halves, activation or Activation())

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        """An operand as `input_precision` stores it."""
        return values.astype(np.float16).astype(values.dtype) if self.input_precision == "float16" else values

    def _numpy_pass(self, kind: str, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return getattr(reference, kind)(self._geometry_, first, second)

    def _result_shape(self) -> tuple[int, ...]:
        return self._geometry_.input_shape if self.is_transposed else self._geometry_.output_shape


@implementer(IOpenCLUnit, INumpyUnit)
class FilterLayer(Activated, PassRunner):
    """``output = activation(filters applied to input + bias)``"""

    TRAITS = inherited_traits(static=True)

    LOCAL_SETTINGS: ClassVar[tuple[str, ...]] = ("algorithm",)

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        activation: str | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        input_precision: str = "ieee",
        algorithm: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        for name, value, valid in (
            ("input_precision", input_precision, _PRECISIONS),
            ("algorithm", algorithm, ("auto", *ALGORITHMS)),
        ):
            if value not in valid:
                raise ConfigError(f"{name!r} of {self} cannot be {value!r}. {nearest_hint(value, valid)}")
        self.activation = Activation.in_a_store(activation or self.ACTIVATION, alpha, beta)
        self.input_precision, self.algorithm = input_precision, algorithm

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs) or ("weights" in self.data_links and not self.weights):
            return True
        if self.input_precision == "float16" and self.input.dtype != np.float32:
            raise BadFormatError(
                f"input_precision='float16' of {self} needs float32, not {self.input.dtype}."
            )
        g = self._geometry_ = self._measure(*map(Value.of, self.input_arrays())).checked(self)
        self.allocate_output()
        fan_in, fan_out = (g.depth, g.taps * g.group_filters)[:: -1 if self.is_transposed else 1]
        self.allocate_weights(g.weights_shape, fan_in, fan_out, rectified=self.activation.name == "relu")
        self.allocate_bias(self._result_shape()[-1])
        return None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        g = self._measure(*inputs).checked(self)
        bias = {"bias": (g.channels if self.is_transposed else g.filters,)} if self.include_bias else {}
        return self._output_for(g, *inputs), {"weights": g.weights_shape, **bias}

    def numpy_run(self) -> None:
        self.output.assign(self._numpy_result().reshape(self.output.shape))

    def ocl_run(self) -> None:
        self._ocl_result(self.output)

    def work(self) -> tuple[int, int]:
        return self._geometry_.flops, self.input.nbytes + self.weights.nbytes + self.output.nbytes

    def _measure(self, *inputs: Value) -> Geometry:
        raise NotImplementedError

    def _output_for(self, g: Geometry, *inputs: Value) -> Value:
        return inputs[0].with_samples((g.input_shape if self.is_transposed else g.output_shape)[1:])

    def with_scaling(self, node: Node, scaling: Scaling) -> Node | None:
        if self.input_precision == "float16" or not node.state:  # Scaled halves would round differently.
            return None
        weights, (scale, shift, activation) = node.state["weights"], scaling
        state = {
            "weights": (weights * (scale if self.is_transposed else scale[:, None])).astype(weights.dtype),
            "bias": (node.state.get("bias", 0) * scale + shift).astype(weights.dtype),
        }
        shapes = {name: values.shape for name, values in state.items()}
        scaled = node.changed(
            settings={**node.settings, "include_bias": True}, state=state, parameters=shapes
        )
        return self.with_activation(scaled, activation)

    def _onnx_operands(self, graph: Builder, x: str) -> tuple[str, np.ndarray, list[np.ndarray]]:
        """The input and the weights as the layer rounds them, and its bias if it has one."""
        if self.input_precision == "float16":
            x = graph.node("Cast", graph.node("Cast", x, to=FLOAT16), to=FLOAT)
        return x, self._rounded(self.weights.mem), [self.bias.mem] if self.bias else []

    @property
    def _kind(self) -> str:
        return "transposed" if self.is_transposed else "forward"

    def _tasks(self) -> list[Task]:
        residual = self.fusion_ and self.fusion_.residual
        task = self._task(self._kind, residual.activation if residual else self.activation)
        return [dataclasses.replace(task, keeps_filters=self.training is False)]

    def _numpy_result(self) -> np.ndarray:
        sums = self._numpy_pass(self._kind, self._rounded(self.input.mem), self._rounded(self.weights.mem))
        if self.bias:
            sums += self.bias.mem
        return self.activation.value(sums)

    def _ocl_result(self, result: Array) -> None:
        residual = self.fusion_ and self.fusion_.residual
        ends = (residual.total, residual.addend) if residual else (result,)
        self._passes_[self._kind](self.input, self.weights, self.bias or None, *ends)

    def can_add_residual(self, array: Array) -> bool:
        """With any choice that a snapshot may bring."""
        is_plain = self.activation.is_linear and not self.TRAITS.gives_probabilities
        return is_plain and all(map(passes.can_add, passes.allowed_choices(self._tasks()[0], self.algorithm)))


@implementer(IOpenCLUnit, INumpyUnit)
class FilterGradient(GradientDescentBase, PassRunner):
    """The gradients of a `FilterLayer`."""

    TRAITS = inherited_traits(static=True)

    FORWARD_ATTRS: ClassVar[tuple[str, ...]] = ("activation", "input_precision", "algorithm")

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.activation = Activation(self.ACTIVATION)
        self.weights = None  # type: ignore[assignment]
        self.demand("weights")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        self._follow_forward()
        if super().initialize(device=device, **kwargs):
            return True
        self.activation.require(self.activation.is_fusable)
        g = self._geometry_ = self._measure().checked(self)
        self.require_size("err_output", self._result_shape())
        self.require_size("weights", g.weights_shape)
        if not (self.activation.is_linear or self.output):
            raise MissingAttributeError(f"{self} needs 'output' for its activation: link it with link_attrs.")
        return None

    def numpy_run(self) -> None:
        deltas = self.err_output.mem.reshape(self._result_shape())
        if not self.activation.is_linear:
            deltas = deltas * self.activation.slope(None, self.output.mem.reshape(deltas.shape))
        if self.current_batch_size < len(deltas):
            deltas = deltas.copy()
            deltas[self.current_batch_size :] = 0
        errors = rounded_errors(deltas) if self.input_precision == "float16" else deltas
        if self.need_err_input:
            weights = self._rounded(self.weights.mem)
            self.err_input.assign(self._numpy_pass(self._kind, errors, weights).reshape(self.input.shape))
        if self.need_gradient_weights:
            operands = (self._rounded(self.input.mem), errors)[:: -1 if self.is_transposed else 1]
            self.gradient_weights.assign(self._numpy_pass("gradient", *operands).reshape(self.weights.shape))
            if self.bias:
                self.gradient_bias.assign(deltas.reshape(-1, deltas.shape[-1]).sum(axis=0))

    def ocl_init(self) -> None:
        super().ocl_init()
        task, shape = self._task("gradient", self.activation), self._result_shape()
        sums = self.fusion_.sums_read if self.fusion_ else None
        self._deltas_: Callable[..., Array] = (
            Deltas(task, shape) if sums is None else given_deltas(self._task("gradient"), sums)
        )
        self._scale_ = ErrorScale(task, shape, self._products()) if task.halves else None

    def ocl_run(self) -> None:
        errors, learns = self.err_output, self.need_gradient_weights
        bias_gradient = self.gradient_bias if learns and self.bias else None
        if both := self._passes_.get("both"):
            arrays = {
                "input": self.input,
                "weights": self.weights,
                "output": self.output,
                "err_output": errors,
            }
            results = (
                self.err_input if self.need_err_input else None,
                self.gradient_weights if learns else None,
            )
            both(arrays, self.current_batch_size, *results, bias_gradient)
            return
        deltas = self._deltas_(errors, self.output or errors, self.current_batch_size, bias_gradient)
        if self._scale_:
            deltas = self._scale_.apply(deltas)
        if learns:
            operands = (deltas, self.input) if self.is_transposed else (self.input, deltas)
            self._passes_["gradient"](*operands, self.gradient_weights)
        if self.need_err_input:
            self._passes_[self._kind](deltas, self.weights, None, self.err_input)
        if self._scale_:
            self._scale_.undo(self._products())

    def work(self) -> tuple[int, int]:
        count = self.need_err_input + self.need_gradient_weights
        return count * self._geometry_.flops, count * (
            self.input.nbytes + self.weights.nbytes + self.err_output.nbytes
        )

    def _measure(self) -> Geometry:
        raise NotImplementedError

    @property
    def _kind(self) -> str:
        return "forward" if self.is_transposed else "transposed"

    def _tasks(self) -> list[Task]:
        needs = {"gradient": self.need_gradient_weights, self._kind: self.need_err_input}
        return [self._task(kind) for kind, is_needed in needs.items() if is_needed]

    def _built(self, chosen: list[tuple[Task, Choice]]) -> dict[str, Callable[..., None]]:
        if self._by_lines:
            return {"both": depthwise_lines.Backward(self._task("gradient", self.activation))}
        return super()._built(chosen)

    def sums_of(self, array: Array, fusion: Fusion) -> ChannelSums | None:
        """The writer of the errors can give the deltas, and their sums."""
        has_work = not self.activation.is_linear or (self.need_gradient_weights and self.bias)
        fits = array is self.err_output and array.shape[-1] == self._result_shape()[-1]
        if self._can_go_by_lines(fusion) or self.input_precision == "float16" or not (has_work and fits):
            return None
        y = Producer.of(self, "y", array.shape, y=batch(self, "output", array.shape))
        return ChannelSums([y.slope(self.activation, y).cleared_by(self)])

    def _products(self) -> list[Array]:
        """What the passes write."""
        return [self.gradient_weights] * self.need_gradient_weights + [self.err_input] * self.need_err_input

    def _follow_forward(self) -> None:
        """A unit linked by hand still takes its settings from the layer whose arrays it shares."""
        link = self.data_links.get("output") or self.data_links.get("weights")
        if link is not None and isinstance(link.source, FilterLayer):
            names = (n for n in self.FORWARD_ATTRS if n not in self.data_links and hasattr(link.source, n))
            self.link_attrs(link.source, *names)
