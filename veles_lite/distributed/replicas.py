"""Keeps the replicas, which are the copies of the model in the processes, identical.

All processes start from the same values and apply the same summed gradients, so their parameters should agree
bit for bit. A user's unit that learns from its own process's samples alone would break that silently. So the
processes compare checksums from time to time, and stop if those differ.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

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

#: The arrays of these units are not compared: they hold a process's own samples, or follow from the weights.
_UNCOMPARED = Loader | EvaluatorBase | FeatureCache | Updater | MovingAverage


class ReplicatedArray(NamedTuple):
    """An array that must be the same in all processes. It is the attribute `name` of `unit`."""

    unit: Unit
    name: str
    array: Array | np.ndarray


class ReplicaError(UserError):
    """The processes no longer hold the same parameters."""


def synchronize(workflow: Workflow) -> None:
    """Refuse processes that were set up differently, and give all of them the starting values of rank 0."""
    peers, replicated = workflow.peers, list(replicated_arrays(workflow))
    _require_same_setup(workflow, replicated)
    for _, _, array in _differing_arrays(workflow, replicated):
        values = peers.gather(np.array(array) if peers.rank == 0 else None)[0]
        if isinstance(array, Array):
            array.assign(values)
        else:
            array[...] = values


def require_identical(workflow: Workflow) -> None:
    """Raise `ReplicaError` in all processes unless their parameters agree bit for bit."""
    if not (differing := _differing_arrays(workflow, list(replicated_arrays(workflow)))):
        return
    # One faulty unit soon makes the other units' arrays differ too. Most built-in layers have the trait
    # `static`, so a unit without it is probably the user's, and the likelier cause.
    suspects = [each for each in differing if not traits_of(each.unit).static] or differing
    unit, name, _ = suspects[0]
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
    """A unit that compares the processes' parameters after steps 1, 2, 4, ... and after each epoch.

    It runs right after the loader, so it sees the result of the previous step. It checks all units of
    `outermost`, which may contain its own workflow.
    """

    def __init__(
        self, workflow: Workflow | None, *, outermost: Workflow, loader: Loader, **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.outermost, self.loader = outermost, loader
        self._previous_step_ended_training = False

    def run(self) -> None:
        finished_steps = self.run_calls
        is_power_of_two = finished_steps.bit_count() == 1
        if self.peers.size > 1 and (self._previous_step_ended_training or is_power_of_two):
            require_identical(self.outermost)
        self._previous_step_ended_training = bool(self.loader.train_ended)


def replicated_arrays(workflow: Workflow) -> Iterator[ReplicatedArray]:
    """Yield the arrays of `workflow` that are compared. A shared array is yielded only once."""
    units = [unit for unit in workflow.walk() if unit.is_initialized]
    batch_sizes = {len(unit.minibatch_data) for unit in units if isinstance(unit, Loader)}
    seen: set[int] = set()
    for unit in units:
        for name in _replicated_names(unit, batch_sizes):
            array = getattr(unit, name, None)
            if isinstance(array, Array | np.ndarray) and array.size and id(array) not in seen:
                seen.add(id(array))
                yield ReplicatedArray(unit, name, array)


def _replicated_names(unit: Unit, batch_sizes: set[int]) -> list[str]:
    """Return the names of the unit's attributes that are compared if they hold arrays."""
    is_static = traits_of(unit).static
    if isinstance(unit, _UNCOMPARED) or (is_static and isinstance(unit, GradientDescentBase)):
        return []
    declared = [*getattr(unit, "PARAMETERS", Forward.PARAMETERS), *unit.state_names()]
    # A unit is trusted to have declared all that it learns if it is static, or if its author has made it
    # IDistributable. A layer's units may merely inherit that interface, so it does not count for them.
    is_layer = isinstance(unit, Forward | GradientDescentBase)
    if is_static or (IDistributable.providedBy(unit) and not is_layer):
        return declared
    return declared + [name for name, value in vars(unit).items() if _looks_learned(name, value, batch_sizes)]


def _looks_learned(name: str, value: object, batch_sizes: set[int]) -> bool:
    """Guess whether an undeclared attribute holds learned values: floats that are not scratch or per sample.

    An array with a row for each sample differs between the processes by design, and only its length tells it
    apart. So a learned array that happens to be as long as the batch is missed, unless it is in ``STATE``.
    """
    if not isinstance(value, Array | np.ndarray) or not value.size or value.dtype.kind != "f":
        return False
    is_scratch = name.endswith("_") or name.startswith("gradient") or getattr(value, "shallow_pickle", False)
    is_per_sample = value.ndim > 0 and len(value) in batch_sizes
    return not is_scratch and not is_per_sample


def _require_same_setup(workflow: Workflow, replicated: list[ReplicatedArray]) -> None:
    """Raise `ConfigError` in all processes if any differs from rank 0 in its seed, data or net."""
    loaders = [unit for unit in workflow.walk() if isinstance(unit, Loader) and unit.is_initialized]
    setup = {
        "the random seed": workflow.run_seed,
        "the numbers of test, validation and training samples": [
            list(each.class_lengths) for each in loaders
        ],
        "minibatch_size": [each.max_total_minibatch_size for each in loaders],
        "the classes": [each.class_names for each in loaders],
        "the parameters": [
            (unit.name, name, array.shape, array.dtype.name) for unit, name, array in replicated
        ],
    }
    first, *others = workflow.peers.gather(setup)
    for rank, other in enumerate(others, 1):
        for subject in setup:
            if other[subject] != first[subject]:
                raise ConfigError(
                    f"The processes differ in {subject}: rank 0 has {first[subject]!s:.200}, and rank {rank} "
                    f"{other[subject]!s:.200}. Give all the same workflow, settings and data."
                )


def _differing_arrays(workflow: Workflow, replicated: list[ReplicatedArray]) -> list[ReplicatedArray]:
    """Return those of the `replicated` arrays whose checksums are not the same in all processes."""
    by_key = {(index, each.name): each for index, each in enumerate(replicated)}
    checksums = {
        key: hashlib.sha256(np.ascontiguousarray(each.array).data).digest() for key, each in by_key.items()
    }
    by_rank = cast(MPIPeers, workflow.peers).gather_to_check(checksums)
    all_keys = set().union(*by_rank)
    differing = {key for key in all_keys if len({of_rank.get(key) for of_rank in by_rank}) > 1}
    if any(of_rank.keys() != all_keys for of_rank in by_rank):
        names = ", ".join(sorted({name for _, name in differing}))
        raise ReplicaError(f"The processes no longer hold the same arrays ({names}), so the run has stopped.")
    return [each for key, each in by_key.items() if key in differing]
