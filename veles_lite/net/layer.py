"""All that nets and tools may ask of a layer. The defaults are the answers that are safe for any."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from veles_lite.memory import Array
from veles_lite.net.value import Value

if TYPE_CHECKING:
    from veles_lite.net.node import Node

Shapes = dict[str, tuple[int, ...]]
Settings = dict[str, Any]
#: The setting by which the data sizes a net's head.
SIZE = "output_sample_shape"


class Accesses(NamedTuple):
    """The outputs of layers and the errors that a unit reads in a step, and those that it writes in full."""

    reads: list[Array]
    writes: list[Array]


class Scaling(NamedTuple):
    """``activation(x * scale + shift)``, channel by channel."""

    scale: np.ndarray
    shift: np.ndarray
    activation: Settings


class Foreign(NamedTuple):
    """An Array as PyTorch keeps it: its name and shape there, and what puts its values in our order."""

    name: str
    shape: tuple[int, ...]
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray


#: As a filling, each sequence's own last step.
LAST_STEP: Any = "last step"


class Padding(NamedTuple):
    """How a layer comes to give for each padded sequence what it would for that one alone."""

    #: From the lengths of the input to those of the output; None if that has no steps.
    lengths: Callable[[np.ndarray], np.ndarray] | None
    #: What the padding of the input has to hold.
    fill: Any = 0
    #: For each length, what the last few steps of the output are multiplied by, from the end backwards.
    factors: Callable[[np.ndarray], np.ndarray] | None = None


STEPWISE, WITHOUT_STEPS = Padding(np.asarray), Padding(None)


class WholeNumbers(NamedTuple):
    noun: str
    allowed: range


class Layer:
    """The declarations of a forward unit.

    Those that take a `Node` are asked of a unit that was made from it, and is not initialized.
    """

    MAPPING: ClassVar[str | Collection[str]] = ()
    #: The Arrays that are learned. Empty ones do not count, and ``allocate_parameter`` adds its own.
    PARAMETERS: tuple[str, ...] = ("weights", "bias")

    # Settings. The bases' names count too.

    #: Those that a resumed run may change, since a trained layer computes the same whatever they are.
    TRAINING_SETTINGS: ClassVar[tuple[str, ...]] = ()
    #: Those that belong to one process and its device, and are not stored.
    LOCAL_SETTINGS: ClassVar[tuple[str, ...]] = ("rand", "view_group")
    #: Those that the layer parses itself. Any other stored one is no more than numbers and words.
    PARSED_SETTINGS: ClassVar[tuple[str, ...]] = ()
    #: State that is None until the layer has been trained.
    UNSET_AT_FIRST: ClassVar[tuple[str, ...]] = ()

    # Shapes

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        """The output for these inputs, and the shape of each parameter. It allocates nothing.

        A layer without this rule is initialized once to find them.
        """
        raise NotImplementedError

    @property
    def partner(self) -> Any:
        """The layer that this one undoes. Its input follows this one's own in `shapes_for` and `to_onnx`."""
        return None

    TAKES_WHOLE_NUMBERS: ClassVar[bool] = False

    def integer_inputs(self, *inputs: Value) -> dict[int, WholeNumbers]:
        """By their places, the inputs that hold such things as indices."""
        return {}

    def over_padding(self) -> Padding | None:
        """Asked of an initialized layer whose input has lengths. None refuses those."""
        return None

    # The backward pass

    #: Whether the gradient unit is right outside training too.
    HAS_GRADIENT_IN_EVALUATION: ClassVar[bool] = True
    #: Whether the output is a softmax, and the gradient unit takes the gradient at its logits.
    GIVES_PROBABILITIES: ClassVar[bool] = False

    def kept_for_backward(self) -> Collection[str]:
        """Which of ``"input"`` and ``"output"`` the gradient unit reads."""
        return ("input", "output")

    #: A method that writes the last run's output again and changes nothing else, if that takes one pass.
    recompute: Any = None

    def part_taken(self, x: Value) -> tuple[int, range] | None:
        """The axis of the input `x`, and the places along it, if the output is just a copy of those."""
        return None

    def forward_only_settings(self) -> Settings:
        """Settings that spare work where there is no backward pass."""
        return {}

    # Folding and fusing, outside training

    IS_IDLE_IN_EVALUATION: ClassVar[bool] = False

    def as_activation(self, node: Node) -> Settings | None:
        """The settings by which another layer would apply this one as it stores its output."""
        return None

    def with_activation(self, node: Node, activation: Settings) -> Node | None:
        """`node` applying that activation too."""
        return None

    def learns_through(self, activation: Settings) -> bool:
        """Whether the gradient unit could go back through that activation."""
        return False

    def as_scaling(self, node: Node) -> Scaling | None:
        return None

    def with_scaling(self, node: Node, scaling: Scaling) -> Node | None:
        """`node` with the scaling in its parameters."""
        return None

    # Other forms of an initialized layer

    #: A method of the graph and a `Port` for each input, which adds the layer's operators and gives its
    #: output. Users' layers have ``export_onnx`` instead, which knows one layout only.
    to_onnx: Any

    def in_pytorch(self, name: str) -> Foreign:
        """How PyTorch keeps the Array `name`."""
        return Foreign("weight" if name == "weights" else name, getattr(self, name).shape)

    def filter_rows(self) -> tuple[np.ndarray, tuple[int, ...] | None] | None:
        """The weights with a row for each filter, and a row's shape as an image, if not that of an input."""
        return None


def declared(cls: type, attribute: str) -> set[str]:
    """The names that `cls` and its bases list in `attribute`."""
    return {name for base in cls.__mro__ for name in vars(base).get(attribute, ())}
