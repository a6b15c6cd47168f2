"""The contract of a pipeline step: it declares its result and its memory, then only fills buffers."""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.accelerated_units import default_dtype
from veles_lite.backends import OpenCLDevice
from veles_lite.error import ConfigError
from veles_lite.support.spelling import nearest_hint

DRAWS = 8
Code = Callable[[Any, Any, "Context"], Any]

_types: dict[str, type[Operation]] = {}


@dataclasses.dataclass(frozen=True)
class State:
    """What a batch is like between two operations. `shape` is that of one sample."""

    shape: tuple[int, ...]
    dtype: np.dtype
    #: The most samples that a batch holds.
    batch_size: int = 1
    #: Where batches are `Array` objects on a device; None where they are ndarrays.
    device: OpenCLDevice | None = None
    layout: str = "NHWC"
    contiguous: bool = True
    #: The floating-point type of the net that the pipeline feeds.
    precision: np.dtype = dataclasses.field(default_factory=default_dtype)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        object.__setattr__(self, "precision", np.dtype(self.precision))

    @property
    def size(self) -> int:
        """The number of values in a sample."""
        return math.prod(self.shape)

    def replace(self, **changes: Any) -> State:
        return dataclasses.replace(self, **changes)


class AllocationQuery(NamedTuple):
    """Asks for a destination buffer. `shape` is that of one sample."""

    shape: tuple[int, ...]
    dtype: DTypeLike


class Context:
    """What an operation knows of the batch in hand."""

    #: The place of each sample in the data set.
    indices: Any
    epoch = 0
    training = False

    def __init__(self, draw: Callable[[Any, int], Any]) -> None:
        self._draw = draw

    @property
    def draws(self) -> Any:
        """Eight float32 numbers in [0, 1) for each sample, fixed by seed, operation, epoch and index."""
        return self._draw(self.indices, self.epoch)


class Operation:
    """A step of a pipeline. Subclasses define `generate_code`, and say what they change or need.

    Keep each argument of the constructor in an attribute of the same name, so that it can be stored.
    """

    #: The operation's ``"type"`` in a list of dicts; by default its class's name in snake case.
    MAPPING: ClassVar[str]
    #: Whether validation, testing and prediction leave the operation out.
    training_only: ClassVar[bool] = False
    #: What the operation receives. The pipeline sets it.
    state: State

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "MAPPING" not in vars(cls):
            cls.MAPPING = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        taken = _types.get(cls.MAPPING)
        if taken is not None and taken.__module__.startswith(f"{__package__}."):
            raise ConfigError(
                f"{cls.MAPPING!r} is a built-in operation: give {cls.__name__} another MAPPING."
            )
        if not cls.MAPPING.startswith("_"):
            _types[cls.MAPPING] = cls

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in settings_of(self).items() if np.size(value) <= 4)
        return f"{type(self).__name__}({', '.join(shown)})"

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        """The state of the result, and the buffer that it needs. By default both are like the input."""
        return allocated(previous_state)

    def generate_code(self) -> Code:
        """A function ``f(batch, destination, context)`` that returns the result, usually `destination`."""
        raise ConfigError(f"The operation {type(self).__name__} does not define generate_code.")

    def runs_on_device(self) -> bool:
        """Whether `generate_code` can work on `Array` objects, which it must if ``state.device`` is set."""
        return False

    def for_evaluation(self) -> Operation | None:
        """What takes the operation's place outside training."""
        return None if self.training_only else self


class PortableOperation(Operation):
    """Base of the built-in operations that have both NumPy code and a kernel."""

    MAPPING = "_portable"

    def runs_on_device(self) -> bool:
        return True

    def generate_code(self) -> Code:
        return self._numpy_code() if self.state.device is None else self._ocl_code()

    def _numpy_code(self) -> Code:
        raise NotImplementedError

    def _ocl_code(self) -> Code:
        raise NotImplementedError


def allocated(state: State, **changes: Any) -> tuple[State, AllocationQuery]:
    """The declaration of a result in a buffer of its own."""
    state = state.replace(contiguous=True, **changes)
    return state, AllocationQuery(state.shape, state.dtype)


def settings_of(operation: Operation) -> dict[str, Any]:
    """The arguments that make `operation` again, as far as it has kept them."""
    names = inspect.signature(type(operation)).parameters
    return {name: getattr(operation, name) for name in names if hasattr(operation, name)}


def as_operation(item: Any) -> Operation:
    """An operation from itself, from its type's name, or from ``{"type": ..., **arguments}``."""
    if isinstance(item, Operation):
        return item
    if isinstance(item, str):
        item = {"type": item}
    if not isinstance(item, Mapping) or "type" not in item:
        hint = f" Write {item.__name__}(...)." if isinstance(item, type) else ""
        raise ConfigError(f'A pipeline holds operations, or dicts with a "type", not {item!r}.{hint}')
    arguments = dict(item)
    name = arguments.pop("type")
    if name not in _types:
        raise ConfigError(f"There is no operation {name!r}. {nearest_hint(name, _types)}")
    return call_checked(_types[name], f"The operation {name!r}", arguments)


def call_checked(function: Callable[..., Any], who: str, arguments: Mapping[str, Any], *first: Any) -> Any:
    """Call with keywords that a user typed; a wrong or missing one is a `ConfigError`."""
    signature = inspect.signature(function)
    try:
        signature.bind(*first, **arguments)
    except TypeError as error:
        valid = list(signature.parameters)[len(first) :]
        for name in set(arguments) - set(valid):
            raise ConfigError(f"{who} takes no {name!r}. {nearest_hint(name, valid)}") from None
        raise ConfigError(f"{who} is {error}.") from None
    return function(*first, **arguments)
