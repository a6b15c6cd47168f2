"""The layers that compute a formula of the user's, and that hold a free parameter."""

from __future__ import annotations

import keyword
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.net.layer import (
    LAST_STEP,
    STEPWISE,
    WITHOUT_STEPS,
    Padding,
    Settings,
    Shapes,
    inherited_traits,
)
from veles_lite.net.node import Node
from veles_lite.net.onnx import Builder, Port
from veles_lite.net.value import Value
from veles_lite.settings import REQUIRED, integers, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.bases.formula import FormulaForward, FormulaGradient, Operand, batch_operand
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.kernels import Map
from veles_lite.znicz.compute.formula.parsing import FUNCTIONS, parse
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.joins import GDJoin, Join

__all__ = ["Expression", "FreeParameter", "GDExpression", "GDFreeParameter"]

#: A formula has at most this many inputs and parameters, since each and its gradient are kernel arguments.
_MAX_OPERANDS = 32
#: A starting value has to be smaller than this, so that a float32 can hold it.
_MAX_STARTING_VALUE = 1e38
#: A parameter becomes an attribute, so its name must not look like an input, a gradient or a private name.
_PARAMETER_NAME = re.compile(r"(?!x\d*$|gradient_|input_|err_)[A-Za-z](\w*[A-Za-z\d])?", re.ASCII)


class _ExpressionFormula:
    """Gives the forward and the gradient unit of an expression its formula and its operands."""

    inputs: Any
    output: Array
    #: The formula, in ``x0``, ``x1`` and so on, and in the parameters that are `_learned`.
    _parsed: terms.Term
    _learned: tuple[str, ...]

    def _term(self) -> terms.Term:
        return self._parsed

    def _operands(self) -> dict[str, Operand]:
        shape = (*[1] * (self.output.ndim - 1), Value.of(self.output).channels)
        inputs = {f"x{index}": batch_operand(array, self.output) for index, array in enumerate(self.inputs)}
        return inputs | {name: Operand(getattr(self, name), shape) for name in self._learned}


class Expression(_ExpressionFormula, Join, FormulaForward):
    """Computes an elementwise `formula` of the inputs ``x0``, ``x1`` and so on. ``x`` stands for ``x0``.

    `parameters` gives the formula's other names their starting values. Each is learned for each channel.
    An input that lacks an axis of another, or has the size 1 there, is broadcast along it.
    """

    MAPPING = "expression"
    TRAITS = inherited_traits()
    _MIN_INPUTS = 1

    formula: str = setting(REQUIRED, "The formula, such as 'x * sigmoid(gain * x)'.", parsed=True)
    parameters: Any = setting(
        None, "The starting value of each learned name: one number, or one for each channel.", parsed=True
    )

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        parameters = self.parameters
        if not isinstance(parameters, Mapping | None):
            raise ConfigError(
                f"'parameters' of {self} maps names to starting values, not {parameters!r:.60}."
            )
        self.parameters = dict(parameters or {})
        self._learned = tuple(self.parameters)
        for name in self._learned:
            self._check_name(name)
            self._starting_values(name)  # This raises if they are invalid.
            setattr(self, name, Array())
        self.PARAMETERS = tuple(dict.fromkeys((*self.PARAMETERS, *self._learned)))
        self._parsed = self._parse(None)

    def allocate_arrays(self, shapes: Shapes) -> None:
        self._parsed = self._parse(len(self.inputs))
        for name, shape in shapes.items():
            is_new = not getattr(self, name)
            self.allocate_parameter(name, shape, "constant", 0)
            if is_new:
                getattr(self, name).assign(self._starting_values(name))

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        self._parse(len(inputs))  # This raises unless the formula uses exactly these inputs.
        # The output has the axes of the input with the most, and channels if any input has them.
        axes = max((x.axes.removesuffix("C") for x in inputs), key=len)
        if any(x.axes.endswith("C") for x in inputs):
            axes += "C"
        self._require(
            "whose axes are all among those of one", all({*x.axes} <= {*axes} for x in inputs), inputs
        )
        # These are the sets of sizes that the inputs have along each axis.
        batch_sizes, *others = (
            set(sizes) for sizes in zip(*(x.sizes_along(axes) for x in inputs), strict=True)
        )
        fits = len(batch_sizes) == 1 and all(len(sizes - {1}) <= 1 for sizes in others)
        self._require("whose sizes are equal or 1", fits, inputs)
        output = inputs[0].with_samples(list(map(max, others)), axes)
        for name in self._learned:
            if (count := self._starting_values(name).size) not in (1, output.channels):
                raise BadFormatError(
                    f"{name!r} of {self} has {count} values, for {output.channels} channels."
                )
        return output, dict.fromkeys(self._learned, (output.channels,))

    def over_padding(self) -> Padding | None:
        """Ask for the last step as padding, since a formula such as ``log(x)`` has no value at 0."""
        are_aligned = all(x.ndim == self.output.ndim for x in self.inputs if x.lengths)
        return STEPWISE._replace(fill=LAST_STEP) if are_aligned else None

    def as_activation(self, node: Node) -> Settings | None:
        found = Activation.of_term(self._parsed, "x0") if len(node.inputs) == 1 else None
        return None if found is None else found.settings

    def _parse(self, input_count: int | None) -> terms.Term:
        """Return the formula's term. While `input_count` is None, the formula may name any input."""
        if (input_count or 1) + len(self._learned) > _MAX_OPERANDS:
            raise ConfigError(f"{self} may have {_MAX_OPERANDS} inputs and parameters at most.")
        inputs = [f"x{index}" for index in range(input_count or _MAX_OPERANDS)]
        term = parse(self.formula, ["x", *inputs, *self._learned], self)
        term = terms.substituted(term, {terms.name("x"): terms.name("x0")})
        used = terms.names_in([term])
        if unused := [name for name in (*inputs[: input_count or 0], *self._learned) if name not in used]:
            raise ConfigError(f"The formula of {self} does not use {unused[0]!r}. Use it, or take it away.")
        return term

    def _check_name(self, name: Any) -> None:
        """Refuse a name that cannot become an attribute of both the forward and the gradient unit."""
        if not (isinstance(name, str) and _PARAMETER_NAME.fullmatch(name)) or keyword.iskeyword(name):
            raise ConfigError(f"{self} cannot have a parameter {name!r:.60}: give it a name such as 'gain'.")
        is_taken = name in FUNCTIONS or any(hasattr(unit, name) for unit in (self, GDExpression(None)))
        if is_taken and name not in Forward.PARAMETERS:
            raise ConfigError(f"{self} cannot have a parameter {name!r}: that name is taken. Choose another.")

    def _starting_values(self, name: str) -> np.ndarray:
        given = self.parameters[name]
        numbers = given if isinstance(given, list | tuple | np.ndarray) else [given]
        if not all(
            isinstance(n, Real) and -_MAX_STARTING_VALUE < float(n) < _MAX_STARTING_VALUE for n in numbers
        ):
            raise ConfigError(
                f"{name!r} of {self} starts from a number, or one for each channel, not {given!r:.60}."
            )
        return np.array(numbers, np.float64)


class GDExpression(_ExpressionFormula, GDJoin, FormulaGradient):
    """The gradients of an `Expression`, which are derived from its formula."""

    MAPPING = "expression"
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("_parsed", "_learned")

    def _gradient_arrays(self) -> dict[str, Array]:
        inputs = enumerate(self.err_inputs if self.need_err_input else ())
        learned = self._learned if self.need_gradient_weights else ()
        targets = {f"x{index}": array for index, array in inputs}
        return targets | {name: getattr(self, f"gradient_{name}") for name in learned}


class _FreeParameterFormula:
    """Gives the forward and the gradient unit of a free parameter their formula: the weights."""

    weights: Array

    def _term(self) -> terms.Term:
        return terms.name("weights")

    def _operands(self) -> dict[str, Operand]:
        return {"weights": Operand(self.weights, (1, *self.weights.shape))}


class FreeParameter(_FreeParameterFormula, FormulaForward):
    """Outputs its `weights` for every sample, like a bare ``torch.nn.Parameter``. Frozen, it is a constant.

    It reads nothing of its input but the number of samples. `layout` names its axes, as ``"NTC"`` does.
    """

    MAPPING = "parameter"
    TRAITS = inherited_traits(integer_input="ignored")

    shape: tuple[int, ...] = setting(REQUIRED, "The shape of one sample of the output.", integers(least=1))
    layout: str | None = setting(None, "A letter for each axis of the output, such as 'NTC'.")

    def over_padding(self) -> Padding | None:
        return WITHOUT_STEPS

    def allocate_arrays(self, shapes: Shapes) -> None:
        self.allocate_parameter("weights", shapes["weights"], self.weights_filling, self.weights_stddev or 0)

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x = inputs[0]
        output = Value.of_samples(self.shape, x.precision, self.layout).with_batch(x.shape[0])
        return output, {"weights": output.sample_shape}

    def to_onnx(self, graph: Builder, *inputs: Port) -> Port:
        batch = graph.node("Shape", inputs[0].name, end=1)
        return self.output_port(
            graph.node("Expand", self.weights.mem, graph.node("Concat", batch, self.weights.shape, axis=0))
        )


class GDFreeParameter(_FreeParameterFormula, FormulaGradient):
    """Adds up `err_output` over the samples. The gradient at the input is zero."""

    MAPPING = "parameter"
    TRAITS = inherited_traits()

    def numpy_run(self) -> None:
        super().numpy_run()
        if self.need_err_input:
            self.err_input.assign(0)

    def ocl_init(self) -> None:
        super().ocl_init()
        self._clear_ = Map(self, [terms.number(0)], {}, self.input.shape)

    def ocl_run(self) -> None:
        super().ocl_run()
        if self.need_err_input:
            self._clear_({}, self.err_input)

    def _gradient_arrays(self) -> dict[str, Array]:
        return {"weights": self.gradient_weights} if self.need_gradient_weights else {}
