"""The layer protocol: what a layer declares to nets, the planner and the exporter.

Built-in layers and users' layers answer in the same way. Every default is the answer that is safe for any
layer, so a class declares only what it wants to gain from. The questions about fusion are in `fusion`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np

from veles_lite.memory import Array
from veles_lite.net.value import Value
from veles_lite.support.declarations import ALLOCATION_METHODS, RUN_METHODS, still_holds

if TYPE_CHECKING:
    from veles_lite.net.node import Node

__all__ = [
    "Accesses",
    "Exportable",
    "Foldable",
    "Layer",
    "Padding",
    "PyTorchArray",
    "Scaling",
    "Traits",
    "WholeNumbers",
    "inherited_traits",
]

#: The shape of each parameter of a layer, by name.
Shapes = dict[str, tuple[int, ...]]
#: Keywords of a unit's constructor, with their values.
Settings = dict[str, Any]
#: The setting that gives a dense layer its number of outputs. For a net's head, the data fills it in.
SIZE = "output_sample_shape"
#: The values of ``input_precision``. A layer with that setting lists those that it takes under this name.
INPUT_PRECISIONS = ("ieee", "fast", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a class of units declares about itself, in its attribute ``TRAITS``.

    The first four traits are promises that let work or memory be saved. A subclass that overrides the
    computation loses them, unless it assigns ``TRAITS`` again. A gradient unit declares only `static`.
    """

    #: Whether the unit may be planned, fused and replayed. On a device, its run only queues kernels, and
    #: outside training always the same ones with the same arguments. They read its inputs and its own arrays,
    #: and write its results in full. It leaves those inputs and results alone between runs, and its state
    #: keeps its types and shapes.
    static: bool = False
    #: Which of the layer's ``"input"`` and ``"output"`` its gradient unit reads.
    backward_reads: tuple[str, ...] = ("input", "output")
    #: Whether the output equals the input outside training, as with dropout, so that prediction may drop it.
    identity_in_evaluation: bool = False
    #: The settings that the layer gets where no backward pass follows, so that it can save work.
    forward_only: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    #: Whether the layer keeps the lengths of sequences, and zeros after their ends change no real step.
    stepwise: bool = False
    #: Whether the output is a softmax, and the gradient unit takes the gradient at its logits.
    gives_probabilities: bool = False
    #: Whether the gradient unit also gives the right gradient after a forward pass in evaluation mode.
    gradient_in_evaluation: bool = True
    #: What the layer does with an input of integers: it refuses them, moves them to its output, uses them as
    #: indices, or ignores them because it only reads the input's shape.
    integer_input: Literal["refused", "moved", "indices", "ignored"] = "refused"
    #: Whether some inputs must be whole numbers in a range, which `Layer.integer_inputs` gives.
    takes_indices: bool = False
    #: The names in ``STATE`` that are None until the layer has been trained.
    optional_state: tuple[str, ...] = ()

    #: The arguments of `inherited_traits`, or None if the record was made directly.
    changes: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)

    def without_promises(self) -> Traits:
        """Return the traits that remain for a subclass that computes something else."""
        promises = ("static", "backward_reads", "identity_in_evaluation", "forward_only", "changes")
        return dataclasses.replace(self, **{name: getattr(_UNDECLARED, name) for name in promises})


_UNDECLARED = Traits()


def inherited_traits(**changes: Any) -> Traits:
    """Return a ``TRAITS`` that keeps the base classes' traits and optional methods, except `changes`."""
    return Traits(**changes, changes=changes)


def traits_of(unit: object) -> Traits:
    """Return the traits of any unit or class, or the defaults if it declares none."""
    traits = getattr(unit, "TRAITS", None)
    return traits if isinstance(traits, Traits) else _UNDECLARED


class HasTraits:
    """The base of forward and gradient units. It checks a subclass's declarations when that is defined.

    If the subclass overrides the computation, what its bases promised may be false. Those traits and methods
    are then reset to their defaults, so a caller can rely on whatever it finds on the class.
    """

    TRAITS: ClassVar[Traits] = _UNDECLARED
    #: The optional methods that are reset to this class's defaults if a subclass overrides the computation.
    PROMISES: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not isinstance(cls.TRAITS, Traits):
            raise TypeError(f"TRAITS of {cls.__name__} must be Traits(...) or inherited_traits(...).")
        if cls.TRAITS.changes is not None and "TRAITS" in vars(cls):
            cls._merge_traits()
        for name, default in cls._outdated_declarations().items():
            setattr(cls, name, default)

    @classmethod
    def _merge_traits(cls) -> None:
        """Fill in the traits that `inherited_traits` leaves open, in the order of method resolution."""
        traits = _UNDECLARED
        for own in (vars(base)["TRAITS"] for base in reversed(cls.__mro__) if "TRAITS" in vars(base)):
            traits = own if own.changes is None else dataclasses.replace(traits, **own.changes)
        cls.TRAITS = dataclasses.replace(traits, changes=cls.TRAITS.changes)

    @classmethod
    def _outdated_declarations(cls) -> dict[str, Any]:
        """Return the inherited declarations that no longer hold, each with the default that replaces it."""
        defaults = {name: vars(base)[name] for base in cls.__mro__ for name in vars(base).get("PROMISES", ())}
        defaults["TRAITS"] = cls.TRAITS.without_promises()
        return {
            name: default
            for name, default in defaults.items()
            if getattr(cls, name) != default and not still_holds(cls, name)
        }


class Accesses(NamedTuple):
    """The layers' outputs and gradients that a unit reads in a step, and those that it writes in full."""

    reads: list[Array]
    writes: list[Array]


class Scaling(NamedTuple):
    """The function ``activation(x * scale + shift)``, with a scale and a shift for each channel."""

    scale: np.ndarray
    shift: np.ndarray
    activation: Settings


class PyTorchArray(NamedTuple):
    """An Array as PyTorch keeps it: its name and shape there, and the function that converts its layout."""

    name: str
    shape: tuple[int, ...]
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray


#: As the `fill` of a `Padding`, this asks for each sequence's own last step.
LAST_STEP: Any = "last step"


class Padding(NamedTuple):
    """What a layer needs in order to give each padded sequence the result that it would have alone."""

    #: The function from the input's lengths to the output's, or None if the output has no steps.
    lengths: Callable[[np.ndarray], np.ndarray] | None
    #: The value that the input's padding has to hold.
    fill: Any = 0
    #: The function from lengths to the factors that correct the output's last few steps, the last step first.
    #: An average needs those where its window reaches into the padding.
    factors: Callable[[np.ndarray], np.ndarray] | None = None


#: The `Padding` of a layer that keeps the lengths, and that of a layer whose output has no time steps.
STEPWISE, WITHOUT_STEPS = Padding(np.asarray), Padding(None)


class WholeNumbers(NamedTuple):
    """The whole numbers that an input may hold, and what an error message calls one, such as "token"."""

    noun: str
    allowed: range


class Foldable(HasTraits):
    """The optional methods by which two layers become one. None means that the layer cannot do it.

    The module `passes` calls them on an uninitialized unit that was made from `node`. The node holds the
    weights.
    """

    PROMISES: ClassVar[tuple[str, ...]] = (
        "as_activation",
        "with_activation",
        "learns_through",
        "as_scaling",
        "with_scaling",
    )

    def as_activation(self, node: Node) -> Settings | None:
        """If this layer is only an activation, return the settings that make the layer before apply it."""
        return None

    def with_activation(self, node: Node, activation: Settings) -> Node | None:
        """Return a copy of `node` that also applies `activation` to its output."""
        return None

    def learns_through(self, activation: Settings) -> bool:
        """Return whether the layer's gradient unit could differentiate `activation`, if it were folded in."""
        return False

    def as_scaling(self, node: Node) -> Scaling | None:
        """Return the scale and shift that the layer amounts to outside training, as batch norm does."""
        return None

    def with_scaling(self, node: Node, scaling: Scaling) -> Node | None:
        """Return a copy of `node` that has `scaling` of its output folded into its parameters."""
        return None


class Exportable(HasTraits):
    """The optional methods that relate an initialized layer to ONNX, to PyTorch and to the report."""

    #: A method ``(graph, *input_names)`` that adds the layer's ONNX operators, and returns its output's name.
    export_onnx: Any = None
    #: Like `export_onnx`, with a `Port` in place of each name. Images may then stay channels-first.
    to_onnx: Any = None

    def in_pytorch(self, name: str) -> PyTorchArray:
        """Return how PyTorch keeps the Array `name`, so that its checkpoints can be loaded."""
        return PyTorchArray("weight" if name == "weights" else name, getattr(self, name).shape)

    def filter_rows(self) -> tuple[np.ndarray, tuple[int, ...] | None] | None:
        """Return the weights with a row for each filter, and a row's shape as an image, for the report.

        That shape is None if it is the shape of an input sample.
        """
        return None

    @classmethod
    def _outdated_declarations(cls) -> dict[str, Any]:
        # An ONNX method reads the initialized layer, so it stays right under another constructor or
        # `initialize`. Only overriding a run method outdates it.
        forms = (name for name in ("export_onnx", "to_onnx") if getattr(cls, name) is not None)
        return super()._outdated_declarations() | {
            name: None for name in forms if not still_holds(cls, name, *RUN_METHODS)
        }


class Layer(Foldable, Exportable):
    """What a forward unit may declare beside its ``numpy_run`` and ``ocl_run``. Each has a safe default."""

    #: The layer's ``"type"`` in a layer list, or several such names.
    MAPPING: ClassVar[str | Collection[str]] = ()
    #: The Arrays that are learned. Empty ones do not count, and ``allocate_parameter`` adds its own.
    PARAMETERS: tuple[str, ...] = ("weights", "bias")
    PROMISES: ClassVar[tuple[str, ...]] = ("kept_for_backward", "recompute", "part_taken")

    #: A method that writes the last run's output again, in one cheap pass, and changes nothing else.
    recompute: Any = None

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        """Return the output for these inputs, and the shape of each parameter, without allocating.

        A layer without this method allocates in ``initialize``, and is initialized once to find its shapes.
        """
        raise NotImplementedError

    @classmethod
    def has_shape_rule(cls) -> bool:
        """Return whether the class has a `shapes_for`, and no subclass has changed what it allocates."""
        return cls.shapes_for is not Layer.shapes_for and still_holds(cls, "shapes_for", *ALLOCATION_METHODS)

    @property
    def tied_layer(self) -> Any:
        """The layer that this one undoes. `shapes_for` and ``to_onnx`` then get that layer's input too."""
        return None

    def integer_inputs(self, *inputs: Value) -> dict[int, WholeNumbers]:
        """Return the valid values of the inputs that hold indices or lengths, by the inputs' positions."""
        return {}

    def over_padding(self) -> Padding | None:
        """Return how the initialized layer treats padded sequences, or None to refuse them."""
        return STEPWISE if self.TRAITS.stepwise else None

    def kept_for_backward(self) -> Collection[str]:
        """Return the trait ``backward_reads``. A layer overrides this if it depends on the settings."""
        return self.TRAITS.backward_reads

    def part_taken(self, x: Value) -> tuple[int, range] | None:
        """If the output is only a slice of the input `x`, return the slice's axis and positions."""
        return None
