"""Makes sure that all processes train the same model, and notices if they ever stop doing so."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from veles_lite.distributable import IDistributable
from veles_lite.distributed.mpi import MPIPeers
from veles_lite.error import ConfigError, UserError
from veles_lite.loader import Loader
from veles_lite.memory import Array
from veles_lite.net.layer import traits_of
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.moving_average import MovingAverage
from veles_lite.znicz.training.evaluator_base import EvaluatorBase
from veles_lite.znicz.training.feature_cache import FeatureCache
from veles_lite.znicz.updater import Updater

#: A unit, the name of one of its arrays, and that array.
Parameter = tuple[Unit, str, Array | np.ndarray]
#: The arrays of these units are not compared: they hold a process's own samples, or follow from the weights.
_UNCOMPARED = Loader | EvaluatorBase | FeatureCache | Updater | MovingAverage


class ReplicaError(UserError):
    """The processes no longer hold the same parameters."""


def align(workflow: Workflow) -> None:
    """Refuse processes that were set up differently, and give all of them the starting values of rank 0."""
    peers, parameters = workflow.peers, list(_parameters(workflow))
    loaders = [unit for unit in workflow.walk() if isinstance(unit, Loader) and unit.is_initialized]
    facts = {
        "the random seed": workflow.run_seed,
        "the numbers of test, validation and training samples": [
            list(each.class_lengths) for each in loaders
        ],
        "minibatch_size": [each.max_total_minibatch_size for each in loaders],
        "the classes": [each.class_names for each in loaders],
        "the parameters": [(unit.name, name, held.shape, held.dtype.name) for unit, name, held in parameters],
    }
    first, *others = peers.gather(facts)
    for rank, theirs in enumerate(others, 1):
        what = next((what for what in first if theirs[what] != first[what]), None)
        if what is not None:
            raise ConfigError(
                f"The processes differ in {what}: rank 0 has {first[what]!s:.200}, and rank {rank} "
                f"{theirs[what]!s:.200}. Give all the same workflow, settings and data."
            )
    for _, _, held in _differing(workflow, parameters):
        values = peers.gather(np.array(held) if peers.rank == 0 else None)[0]
        if isinstance(held, Array):
            held.assign(values)
        else:
            held[...] = values


def require_identical(workflow: Workflow) -> None:
    """Raise `ReplicaError` in all processes unless their parameters agree bit for bit."""
    if not (differing := _differing(workflow, list(_parameters(workflow)))):
        return
    # One faulty unit soon spoils the others. The likely cause is one that declares nothing of itself.
    unit, name, _ = min(differing, key=lambda parameter: traits_of(parameter[0]).static)
    devices = sorted(set(workflow.peers.gather(getattr(getattr(unit, "device", None), "name", ""))))
    remedy = (
        f"They run on different devices ({', '.join(devices)}), which may round differently: use one kind."
        if len(devices) > 1
        else "A unit changes it from its own share of the minibatch. Leave updates to an Updater, or return "
        "what they are computed from in arrays_to_sum() of IDistributable, or add it up with "
        "self.peers.sum(). If it is neither a parameter nor state, end its name with an underscore."
    )
    raise ReplicaError(f"{name!r} of {unit} differs between the processes, so the run has stopped. {remedy}")


class ReplicaCheck(Unit):
    """A unit that compares the processes' parameters after steps 1, 2, 4, ... and after each epoch."""

    def __init__(self, workflow: Workflow | None, *, whole: Workflow, loader: Loader, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.whole, self.loader, self._follows_training = whole, loader, False

    def run(self) -> None:
        steps = self.run_calls
        is_power_of_two = steps.bit_count() == 1
        if self.peers.size > 1 and (self._follows_training or is_power_of_two):
            require_identical(self.whole)
        self._follows_training = bool(self.loader.train_ended)


def _differing(workflow: Workflow, parameters: list[Parameter]) -> list[Parameter]:
    """Return those of `parameters` whose checksums are not the same in all processes."""
    keyed = {f"{place}/{name}": (unit, name, held) for place, (unit, name, held) in enumerate(parameters)}
    own = {key: hashlib.sha256(np.ascontiguousarray(each[2]).data).digest() for key, each in keyed.items()}
    digests = cast(MPIPeers, workflow.peers).gather_to_check(own)
    keys = {key for theirs in digests for key in theirs if len({other.get(key) for other in digests}) > 1}
    if keys and any(theirs.keys() != own.keys() for theirs in digests):
        names = ", ".join(sorted({key.partition("/")[2] for key in keys}))
        raise ReplicaError(f"The processes no longer hold the same arrays ({names}), so the run has stopped.")
    return [parameter for key, parameter in keyed.items() if key in keys]


def _parameters(workflow: Workflow) -> Iterator[Parameter]:
    """Yield each unit's parameters and stored state.

    In a unit that declares nothing about itself, any array that looks as if it were learned counts too.
    """
    units = [unit for unit in workflow.walk() if unit.is_initialized]
    rows = {len(unit.minibatch_data) for unit in units if isinstance(unit, Loader)}
    seen: set[int] = set()
    for unit in units:
        is_static = traits_of(unit).static
        if isinstance(unit, _UNCOMPARED) or (is_static and isinstance(unit, GradientDescentBase)):
            continue
        names = [*getattr(unit, "PARAMETERS", Forward.PARAMETERS), *unit.state_names()]
        says_what_it_sums = IDistributable.providedBy(unit) and not isinstance(
            unit, Forward | GradientDescentBase
        )
        if not (is_static or says_what_it_sums):
            names += [name for name, held in vars(unit).items() if _may_be_learned(name, held, rows)]
        for name in names:
            held = getattr(unit, name, None)
            if isinstance(held, Array | np.ndarray) and held.size and id(held) not in seen:
                seen.add(id(held))
                yield unit, name, held


def _may_be_learned(name: str, held: object, rows: set[int]) -> bool:
    """Whether `held` is an array of floats that is neither scratch space nor one row per sample."""
    if not isinstance(held, Array | np.ndarray) or not held.size or held.dtype.kind != "f":
        return False
    is_scratch = name.endswith("_") or name.startswith("gradient") or getattr(held, "shallow_pickle", False)
    return not is_scratch and not (held.ndim and len(held) in rows)
