"""The base class of pipeline operations, and the records that they exchange.

An operation works in two phases. First it declares the `State` of its result and the buffer that it needs.
Then it returns a function that fills that buffer for each batch, so that a batch need not allocate anything.
"""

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
from veles_lite.support.declarations import still_holds
from veles_lite.support.spelling import nearest_hint

#: How many random numbers an operation gets for each sample.
DRAWS = 8
#: An operation's function of a batch, a destination buffer and a context.
Code = Callable[[Any, Any, "Context"], Any]
#: The top, left, height and width of a part of an image: numbers, or arrays with one for each image.
Box = tuple[Any, Any, Any, Any]

#: The operations' classes by their `MAPPING`. Defining a subclass registers it.
_REGISTRY: dict[str, type[Operation]] = {}


@dataclasses.dataclass(frozen=True)
class State:
    """Describes a batch between two operations. `shape` is the shape of one sample."""

    shape: tuple[int, ...]
    dtype: np.dtype
    #: The most samples that a batch holds.
    batch_size: int = 1
    #: The device on which batches are `Array` objects, or None if they are ndarrays.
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
    """An operation's request for a destination buffer. `shape` is the shape of one sample."""

    shape: tuple[int, ...]
    dtype: DTypeLike


class Context:
    """Tells an operation about the present batch: its samples' indices, the epoch, and random numbers."""

    #: The index of each sample in the data set.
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
    """A step of a pipeline. A subclass defines `generate_code`.

    If the result differs from the input in shape or type, it defines `declare_state_and_memory` too.

    Keep each argument of the constructor in an attribute of the same name, so that it can be stored.
    """

    #: The operation's ``"type"`` in a list of dicts; by default its class's name in snake case. A name
    #: that starts with an underscore is not registered.
    MAPPING: ClassVar[str]
    #: Whether validation, testing and prediction leave the operation out.
    training_only: ClassVar[bool] = False
    #: Whether the result depends only on the sample, and the code for a device only queues kernels. It may
    #: then be cached or replayed. A subclass with code of its own has to declare this again.
    IS_DETERMINISTIC: ClassVar[bool] = False
    #: The state of the operation's input. The pipeline sets it.
    state: State

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "MAPPING" not in vars(cls):
            cls.MAPPING = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        registered = _REGISTRY.get(cls.MAPPING)
        if registered is not None and registered.__module__.startswith(f"{__package__}."):
            raise ConfigError(
                f"{cls.MAPPING!r} is a built-in operation: give {cls.__name__} another MAPPING."
            )
        if not cls.MAPPING.startswith("_"):
            _REGISTRY[cls.MAPPING] = cls

    def __repr__(self) -> str:
        # Long arrays, such as a mean image, are left out.
        shown = (f"{name}={value!r}" for name, value in settings_of(self).items() if np.size(value) <= 4)
        return f"{type(self).__name__}({', '.join(shown)})"

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        """Return the state of the result, and the buffer that it needs. By default both match the input."""
        return declare_buffer(previous_state)

    def generate_code(self) -> Code:
        """Return a function ``f(batch, destination, context)``, whose result is usually `destination`."""
        raise ConfigError(f"The operation {type(self).__name__} does not define generate_code.")

    def runs_on_device(self) -> bool:
        """Whether `generate_code` can work on `Array` objects, which it must if ``state.device`` is set."""
        return False

    def for_evaluation(self) -> Operation | None:
        """Return the operation that replaces this one outside training, or None to leave it out."""
        return None if self.training_only else self

    def repeats_its_results(self) -> bool:
        """Return whether a sample is sure to give the same result in every epoch."""
        is_declared = still_holds(type(self), "IS_DETERMINISTIC", "generate_code", "_numpy_code", "_ocl_code")
        return is_declared and self.IS_DETERMINISTIC and self.for_evaluation() is self

    def source_box(self, context: Context) -> Box | None:
        """Return the part of each input image that the result shows, or None if no pixel moves.

        A negative width stands for a mirrored image.
        """
        return None


class PortableOperation(Operation):
    """The base of operations that have both NumPy code and a kernel."""

    MAPPING = "_portable"

    def runs_on_device(self) -> bool:
        return True

    def generate_code(self) -> Code:
        return self._numpy_code() if self.state.device is None else self._ocl_code()

    def _numpy_code(self) -> Code:
        raise NotImplementedError

    def _ocl_code(self) -> Code:
        raise NotImplementedError


def declare_buffer(state: State, **changes: Any) -> tuple[State, AllocationQuery]:
    """Declare a result that is `state` with `changes`, and that needs a buffer of its own."""
    state = state.replace(contiguous=True, **changes)
    return state, AllocationQuery(state.shape, state.dtype)


def settings_of(operation: Operation) -> dict[str, Any]:
    """Return the constructor's arguments for `operation`, as far as it has kept them in attributes."""
    names = inspect.signature(type(operation)).parameters
    return {name: getattr(operation, name) for name in names if hasattr(operation, name)}


def as_operation(item: Any) -> Operation:
    """Return the operation for an item of a pipeline: an `Operation`, a type's name, or a dict."""
    if isinstance(item, Operation):
        return item
    if isinstance(item, str):
        item = {"type": item}
    if not isinstance(item, Mapping) or "type" not in item:
        hint = f" Write {item.__name__}(...)." if isinstance(item, type) else ""
        raise ConfigError(f'A pipeline holds operations, or dicts with a "type", not {item!r}.{hint}')
    arguments = dict(item)
    name = arguments.pop("type")
    if name not in _REGISTRY:
        raise ConfigError(f"There is no operation {name!r}. {nearest_hint(name, _REGISTRY)}")
    return call_checked(_REGISTRY[name], f"The operation {name!r}", arguments)


def call_checked(function: Callable[..., Any], who: str, arguments: Mapping[str, Any], *first: Any) -> Any:
    """Call `function` with `arguments` that a user typed. A wrong or missing one raises `ConfigError`.

    `who` is the subject of the error's message, and `first` are positional arguments that go before.
    """
    signature = inspect.signature(function)
    try:
        signature.bind(*first, **arguments)
    except TypeError as error:
        valid = list(signature.parameters)[len(first) :]
        if unknown := [name for name in arguments if name not in valid]:
            raise ConfigError(f"{who} takes no {unknown[0]!r}. {nearest_hint(unknown[0], valid)}") from None
        raise ConfigError(f"{who} is {error}.") from None
    return function(*first, **arguments)
