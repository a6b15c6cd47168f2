"""The unit: a node of a workflow, with control links, data links and gates."""

from __future__ import annotations

import copy
import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from zope.interface import Interface, Invalid, implementer
from zope.interface.verify import verifyObject

from veles_lite import prng
from veles_lite.distributable import Peers
from veles_lite.engine.fallback import with_fallback
from veles_lite.error import BadFormatError, GraphError, MissingAttributeError, UserError, VelesException
from veles_lite.memory import Array
from veles_lite.mutable import Bool, Link, LinkableAttribute, link
from veles_lite.settings import DEMANDED, Configurable, setting, settings_of
from veles_lite.support.spelling import nearest_hint

if TYPE_CHECKING:
    from veles_lite.workflow import Workflow

__all__ = ["IUnit", "InterfaceError", "NotInitializedError", "TrivialUnit", "Unit", "UnitException"]

_log = logging.getLogger("veles_lite")
#: The peers of a unit that is not part of a distributed run.
_SINGLE_PROCESS = Peers()


class UnitException(VelesException):
    """A unit's methods were called in a wrong order."""


class NotInitializedError(UnitException):
    """A unit was run before it was initialized."""


class InterfaceError(UserError, NotImplementedError):
    """A unit does not declare an interface that it needs, or lacks one of its methods."""


class IUnit(Interface):
    """What a workflow needs of each of its nodes."""

    def initialize(**kwargs):  # type: ignore[no-untyped-def]
        """Allocate. Return True to be called again after the other units have had their turn."""

    def run():  # type: ignore[no-untyped-def, misc]
        """Do one step of work."""


class _Gate:
    """An attribute that only takes a `Bool`, since a plain bool would never change."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, unit: Unit, value: Bool) -> None:
        if not isinstance(value, Bool):
            raise TypeError(f"{self._name} of {unit} takes a Bool. To set its value, use <<=.")
        unit.__dict__[self._name] = value

    if TYPE_CHECKING:  # Without a getter, reads go straight to the instance.

        def __get__(self, unit: Unit, owner: type) -> Bool: ...


@implementer(IUnit)
class Unit(Configurable):
    """A step of a workflow. Subclasses define ``run`` and, where they allocate, ``initialize``.

    Attributes whose names end in an underscore are transient: pickling and copying drop them, and
    `init_unpickled` makes them again. Attributes that hold functions or methods are dropped too.
    """

    #: The attributes that snapshots keep: Arrays, ndarrays, Bools and plain values. Those that base classes
    #: list are kept too.
    STATE: ClassVar[tuple[str, ...]] = ()
    #: Whether each entry of the state keeps its type and shape after `initialize`, so that a snapshot can be
    #: checked against it. A subclass that adds to the state is checked only if it declares this again.
    FIXED_STATE: ClassVar[bool] = False

    view_group: str = setting(
        "SERVICE",
        "The unit's role in drawings: LOADER, WORKER, EVALUATOR, TRAINER, PLOTTER or SERVICE.",
        stored=False,
    )
    #: The unit's part in a training step: "forward", "loss", "backward", "update", "control" or "other".
    step_phase = "other"

    #: Whether `initialize` starts again on the next device when a build fails; see ``engine/fallback.py``.
    _MAY_CHANGE_DEVICE: ClassVar[bool] = False
    #: The seed of the unit's random streams, which `initialize` fixes.
    run_seed = 0
    #: A seed that replaces the global one. A workflow's `given_seed` applies to its units too.
    given_seed: int | None = None

    # The three gates each hold a `Bool`. Set one with ``unit.gate_skip <<= True``, or assign a shared flag.
    #: While this is true, the unit does not run, and neither do the units that wait for it.
    gate_block = _Gate()
    #: While this is true, the unit does not run, but the units after it do.
    gate_skip = _Gate()
    #: While this is true, the unit runs after any one of its predecessors, without waiting for the others.
    #: The name is VELES's, in which that waiting is a gate. It does not affect `gate_block` or `gate_skip`.
    ignores_gate = _Gate()

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        name: str | None = None,
        ignore_gate: bool = False,
        ignores_gate: bool = False,
        **kwargs: Any,
    ) -> None:
        self.name = name or type(self).__name__
        self.workflow = workflow
        self.links_from: list[Unit] = []
        self.links_to: list[Unit] = []
        self.data_links: dict[str, Link] = {}
        self.demanded = {key for key, each in settings_of(type(self)).items() if each.default is DEMANDED}
        self.gate_block, self.gate_skip = Bool(), Bool()
        self.ignores_gate = Bool(ignore_gate or ignores_gate)  # VELES spells the keyword ``ignore_gate``.
        self.is_initialized = False
        self.stopped = False
        self.run_calls = 0
        self.total_run_time = 0.0
        super().__init__(**kwargs)
        self.init_unpickled()
        if workflow is not None:
            workflow.add_ref(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _install_hooks(cls)

    def __repr__(self) -> str:
        kind = type(self).__name__
        name = vars(self).get("name", kind)
        return kind if name == kind else f"{kind} {name!r}"

    def init_unpickled(self) -> None:
        """Make the transient attributes. It is called by the constructor, and again after unpickling."""

    def initialize(self, **kwargs: Any) -> bool | None:
        """Allocate. Return True to be called again after the other units have had their turn."""
        return None

    if TYPE_CHECKING:  # Left undefined, so that verifying IUnit finds a unit that lacks it.

        def run(self) -> None: ...

    def stop(self) -> None:
        """Release threads and files. It is called when the workflow's run ends, also by an exception."""

    @property
    def peers(self) -> Peers:
        """The processes that run this workflow together."""
        return _SINGLE_PROCESS if self.workflow is None else self.workflow.peers

    @property
    def run_was_called(self) -> bool:
        """Whether the unit has run at least once."""
        return self.run_calls > 0

    @property
    def average_run_time(self) -> float:
        """The mean time of a run on the host, in seconds."""
        return self.total_run_time / max(self.run_calls, 1)

    def link_from(self, *sources: Unit) -> Self:
        """Add control links, so that the unit runs once all of `sources` have run."""
        for source in sources:
            if not isinstance(source, Unit):
                raise TypeError(f"{self} can only be linked from units, not from {source!r}.")
            if source not in self.links_from:
                self.links_from.append(source)
                source.links_to.append(self)
                # The scheduler follows this list, so a unit's successors run in the order of their names.
                source.links_to.sort(key=lambda unit: unit.name)
        return self

    def unlink_from(self, *sources: Unit) -> Self:
        """Remove the control links from `sources`."""
        for source in sources:
            if source in self.links_from:
                self.links_from.remove(source)
                source.links_to.remove(self)
        return self

    def unlink_before(self) -> Self:
        """Remove all incoming control links."""
        return self.unlink_from(*self.links_from)

    def unlink_after(self) -> Self:
        """Remove all outgoing control links."""
        for successor in list(self.links_to):
            successor.unlink_from(self)
        return self

    def unlink_all(self) -> Self:
        """Remove all control links. Data links stay."""
        return self.unlink_before().unlink_after()

    def insert_after(self, predecessor: Unit) -> Self:
        """Link the unit between `predecessor` and all of its other successors."""
        if predecessor is self:
            raise GraphError(f"{self} cannot be inserted after itself.")
        for successor in list(predecessor.links_to):
            if successor is not self:
                successor.unlink_from(predecessor).link_from(self)
        return self.link_from(predecessor)

    def leave_workflow(self) -> None:
        """Leave the workflow, and link the unit's successors from its predecessors."""
        for successor in list(self.links_to):
            successor.link_from(*self.links_from)
        if self.workflow is not None:
            self.workflow.del_ref(self)

    def link_attrs(self, other: Any, *specs: str | tuple[str, str], two_way: bool = False) -> Self:
        """Add data links, so that attributes of this unit read those of `other` from now on.

        A spec is a name that both units use, or the pair ``(name here, name in other)``. Assigning to a
        linked attribute is an error, unless the link is `two_way`.
        """
        for spec in specs:
            pair = (spec, spec) if isinstance(spec, str) else spec
            if not (isinstance(pair, tuple) and len(pair) == 2 and all(isinstance(n, str) for n in pair)):
                raise TypeError(f'link_attrs takes "name" or ("name here", "name there"), not {spec!r}.')
            own_name, source_name = pair
            if not hasattr(other, source_name):
                public = (name for name in dir(other) if not name.startswith("_"))
                raise MissingAttributeError(
                    f"{self} links to {source_name!r}, which {other} does not have. "
                    f"{nearest_hint(source_name, public)}"
                )
            link(self, own_name, other, source_name, two_way)
        return self

    def demand(self, *names: str) -> None:
        """Require these attributes to be linked or assigned by the time of `initialize`."""
        for name in names:
            if not hasattr(self, name):
                setattr(self, name, None)
        self.demanded.update(names)

    def undemand(self, *names: str) -> None:
        """Stop requiring the attributes that `demand` was called with."""
        self.demanded.difference_update(names)

    def verify_interface(self, interface: Any) -> None:
        """Raise `NotImplementedError` unless the unit declares `interface` and has its methods."""
        name = interface.__name__
        if not interface.providedBy(self):
            raise InterfaceError(f"{self} does not declare {name}: add it to the class's @implementer(...).")
        try:
            verifyObject(interface, self)
        except Invalid as error:
            raise InterfaceError(f"{self} does not live up to {name}. {error}") from None

    def get_state(self) -> dict[str, Any]:
        """Return copies of the attributes named in `STATE`, as ndarrays and plain values.

        Linked attributes are left to the unit that owns them.
        """
        state = {}
        for name in self.state_names():
            value = getattr(self, name)
            if not isinstance(value, Array):
                state[name] = bool(value) if isinstance(value, Bool) else copy.deepcopy(value)
            elif value.size:
                state[name] = np.array(value)
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `get_state` gave, after `initialize`. Arrays and flags keep their identity."""
        for name in self.state_names():
            if name not in state:
                continue
            current, value = getattr(self, name), state[name]
            if isinstance(current, Bool):
                current <<= bool(value)  # This sets the flag in place, for all units that share it.
            elif not isinstance(current, Array):
                setattr(self, name, copy.deepcopy(value))
            elif current.size == 0:
                current.reset(np.array(value))
            elif current.shape == np.shape(value):
                current.assign(value)
            else:
                raise BadFormatError(
                    f"{name!r} of {self} has the shape {current.shape}, the stored one {np.shape(value)}."
                )

    # Each unit logs to the logger ``veles_lite.<its name>``.

    def debug(self, message: str, *args: Any) -> None:
        _log.getChild(self.name).debug(message, *args)

    def info(self, message: str, *args: Any) -> None:
        _log.getChild(self.name).info(message, *args)

    def warning(self, message: str, *args: Any) -> None:
        _log.getChild(self.name).warning(message, *args)

    def error(self, message: str, *args: Any) -> None:
        _log.getChild(self.name).error(message, *args)

    def exception(self, message: str, *args: Any) -> None:
        _log.getChild(self.name).exception(message, *args)

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: None if name.endswith("_") or inspect.isroutine(value) else value
            for name, value in vars(self).items()
        }
        if self.workflow is not None and self in self.workflow.units:  # The workflow stores the links.
            del state["links_from"], state["links_to"]
        return state | {"is_initialized": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"links_from": [], "links_to": []} | vars(self) | state)
        for name in self.data_links:
            LinkableAttribute.install(type(self), name)
        self.init_unpickled()

    def state_names(self) -> list[str]:
        """Return the names in the `STATE` of the class and its bases, without the linked ones."""
        names = (name for base in reversed(type(self).__mro__) for name in vars(base).get("STATE", ()))
        return [name for name in dict.fromkeys(names) if name not in self.data_links]

    def unmet_demands(self) -> list[str]:
        """Return the names of the demanded attributes that are still None."""
        return sorted(name for name in self.demanded if getattr(self, name) is None)

    def before_initialize(self, *args: Any, **kwargs: Any) -> None:
        """Check the demands and the settings. It is called before the most derived `initialize`."""
        self.verify_interface(IUnit)
        if missing := self.unmet_demands():
            raise MissingAttributeError(
                f"{self} demands {', '.join(map(repr, missing))}: link it with link_attrs, or assign it."
            )
        self.check_setting_values()
        self.stopped = False
        self.run_seed = self.effective_seed()

    def effective_seed(self) -> int:
        """Return the `given_seed` of the unit or of the nearest workflow with one, else the global seed."""
        if self.given_seed is not None:
            return self.given_seed
        return prng.current_seed() if self.workflow is None else self.workflow.effective_seed()

    def after_initialize(self) -> None:
        """Finish initializing. It is called once the most derived `initialize` has asked for no retry."""

    def before_run(self) -> None:
        """Prepare for a run of the workflow. It is called before any unit runs, and `stop` always follows."""

    def _may_run(self) -> bool:
        """Handle a call of ``run`` on a unit that is uninitialized or stopped, and return whether to go on.

        A plain unit never goes on. `Workflow` overrides this, so that it can be run again after it has ended.
        """
        if not self.is_initialized:
            raise NotInitializedError(f"{self} was run before it was initialized.")
        self.warning("%s was run after it had been stopped, and did nothing.", self)
        return False


def _install_hooks(cls: type[Unit]) -> None:
    """Wrap the class's `initialize` and `run` in their checks and hooks.

    Each class that defines one of these methods gets a wrapper for it, but only the most derived wrapper
    acts. Those that are reached through ``super()`` just call their method, so the hooks run once per call.
    """
    for name, wrap in (("initialize", _checked_initialize), ("run", _counted_run)):
        method = getattr(cls, name, None)
        # `hooked` points to the wrapper itself. If it were just True, a user's decorator would copy it with
        # functools.wraps, and the decorated method would count as wrapped although it is not.
        if method is not None and getattr(method, "hooked", None) is not method:
            wrapper: Any = functools.wraps(method)(wrap(method))
            wrapper.hooked = wrapper
            setattr(cls, name, wrapper)


def _checked_initialize(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return `method` between the unit's ``before_initialize`` and ``after_initialize``."""

    def with_hooks(self: Unit, *args: Any, **kwargs: Any) -> Any:
        self.is_initialized = False
        self.before_initialize(*args, **kwargs)
        if method(self, *args, **kwargs):
            return True
        self.after_initialize()
        self.is_initialized = True
        return None

    with_hooks_and_fallback = with_fallback(with_hooks)

    def initialize(self: Unit, *args: Any, **kwargs: Any) -> Any:
        if type(self).initialize is not initialize:
            return method(self, *args, **kwargs)
        return (with_hooks_and_fallback if self._MAY_CHANGE_DEVICE else with_hooks)(self, *args, **kwargs)

    return initialize


def _counted_run(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return `method` with a check that the unit may run, and a count of its calls and their time."""

    def run(self: Unit) -> None:
        if type(self).run is not run:
            method(self)
        elif (self.is_initialized and not self.stopped) or self._may_run():
            started = perf_counter()
            method(self)
            self.total_run_time += perf_counter() - started
            self.run_calls += 1

    return run


class TrivialUnit(Unit):
    """A unit that does nothing."""

    def run(self) -> None:
        pass
