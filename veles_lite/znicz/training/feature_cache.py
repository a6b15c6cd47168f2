"""Caches the output of a net's frozen first layers, its front, so that they run only in the first epoch.

The units are linked like this::

    loader > feature_gate > the front, skipped while recalling > feature_cache > the other layers
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.loader import TEST, TRAIN, VALID, FullBatchLoader
from veles_lite.loader.pipeline.kernels import over_runs
from veles_lite.loader.schedule import Position
from veles_lite.memory import MAX_ELEMENTS, Array, aligned_zeros
from veles_lite.mutable import Bool
from veles_lite.net.layer import Accesses, traits_of
from veles_lite.settings import REQUIRED, setting
from veles_lite.support.text import counted
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.training.backward import BackwardPass, Epochs, FreezeTimer, has_parameters
from veles_lite.znicz.training.live_net import forward_pass
from veles_lite.znicz.training.net_units import Shortcut

DEFAULT_MEGABYTES = 1024


class FeatureCache(AcceleratedUnit):
    """Stores the outputs of the `kept` layers of `front`, a row for each of `samples`.

    While `recalling` is true, it writes the stored rows into those outputs instead.
    """

    step_phase = "control"

    front: Sequence[Forward] = setting(REQUIRED, "The frozen layers at the start of the net.")
    kept: Sequence[Forward] = setting(REQUIRED, "The layers of the front whose outputs other units read.")
    samples: range = setting(REQUIRED, "The indices of the training and validation samples.")
    indices: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.recalling = Shortcut()
        self.demand("indices")

    @property
    def is_outdated(self) -> bool:
        """Whether anything has written to the front's weights since the front last ran."""
        return self._version_ not in (None, sum(array.version for array in self._weights_))

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self.sources_["feature_cache"] = {}
        self._tables_: list[tuple[Array, Array]] = []
        self._weights_: list[Array] = []
        self._version_: int | None = None

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self._tables_ = [
            (batch, Array(aligned_zeros((len(self.samples), batch.sample_size), batch.dtype)))
            for batch in (layer.output for layer in self.kept)
        ]
        self.init_vectors(*(table for _, table in self._tables_))
        held = (getattr(layer, name) for layer in self.front for name in layer.state_names())
        self._weights_ = [array for array in held if isinstance(array, Array)]
        return None

    def run(self) -> None:
        super().run()
        if not self.recalling:
            self._version_ = sum(array.version for array in self._weights_)

    def numpy_run(self) -> None:
        rows = self.indices.mem[self.indices.mem >= 0] - self.samples.start
        for batch, table in self._tables_:
            if self.recalling:
                batch.assign(0)
                batch.matrix[: len(rows)] = table.mem[rows]
            else:
                table.mem[rows] = batch.matrix[: len(rows)]

    def ocl_init(self) -> None:
        self.build_program({"WIDTH": 1}, dtype=self.kept[0].output.dtype)
        self._keep_, self._recall_ = (
            [
                over_runs(self.get_kernel(name), len(batch), batch.sample_size).bind_last(
                    batch, table, self.indices, self.samples.start, len(batch), batch.sample_size
                )
                for batch, table in self._tables_
            ]
            for name in ("keep_rows", "recall_rows")
        )

    def ocl_run(self) -> None:
        for kernel in self._recall_ if self.recalling else self._keep_:
            kernel()

    def work(self) -> tuple[int, int]:
        return 0, sum(2 * batch.nbytes for batch, _ in self._tables_)

    def accesses(self) -> Accesses:
        return Accesses([layer.output for layer in self.kept], [])

    def forget(self) -> None:
        """Start a new run with an empty cache."""
        self._version_ = None
        if self.peers.size > 1:  # `share` adds up the tables, so the rows of other processes must be 0.
            for _, table in self._tables_:
                table.assign(0)

    def share(self) -> None:
        """Give each process the rows of the others, since it will be served their samples later."""
        if self.peers.size > 1:
            for _, table in self._tables_:
                table.map_write()
                self.peers.sum(table.mem)


class FeatureGate(Unit):
    """Decides whether a step runs the front and stores its output, recalls the output, or does neither.

    Rounding may depend on a sample's row in its minibatch, so features always come from the minibatches of
    the first epoch. A resumed run computes those again, so it continues to the bit with no stored features.
    """

    step_phase = "control"

    loader: FullBatchLoader = setting(REQUIRED, "The loader whose samples are cached.")
    cache: FeatureCache = setting(REQUIRED, "The cache that the gate steers.")
    epochs: float = setting(REQUIRED, "For how many epochs the whole front is frozen.")

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: Whether this step leaves the cache alone.
        self.idle = Bool()

    def run(self) -> None:
        position = self.loader.position_
        recalling: Bool = self.cache.recalling
        self.idle <<= position.kind == TEST or position.epoch > self.epochs or self.cache.is_outdated
        recalling <<= False
        if self.idle:
            return
        if position.epoch == 1:
            self._missing_.pop(position, None)
        else:
            if not self._is_complete_:
                self._complete(position)
            recalling <<= True

    def before_run(self) -> None:
        """Empty the cache, since weights may be changed between two runs without leaving a trace."""
        self.cache.forget()
        self._missing_ = dict.fromkeys(self._first_epoch())
        self._is_complete_ = False

    def _first_epoch(self) -> Iterator[Position]:
        """Yield the position of each training and validation minibatch of the first epoch."""
        for kind in (kind for kind in (TRAIN, VALID) if self.loader.class_lengths[kind]):
            position = Position(kind, 1, 0)
            while position.epoch == 1:
                yield position
                position = self.loader.schedule_.next_of_kind(position)

    def _complete(self, present: Position) -> None:
        """Compute the features that this run has not seen, then serve the `present` minibatch again."""
        if self._missing_:
            self.info("Computing the features of %s minibatches again.", f"{len(self._missing_):,}")
            for position in self._missing_:
                self.loader.serve_at(position)
                for unit in (*self.cache.front, self.cache):
                    unit.run()
                self.cache.device.sync()  # Otherwise an interrupt would wait for the whole queue.
            self.loader.serve_at(present)
        self.cache.share()
        self._is_complete_ = True


def link_feature_cache(
    workflow: Any, loader: Unit, forwards: Mapping[str, Forward], backward: BackwardPass, megabytes: float
) -> None:
    """Add the cache to `workflow`, if the front gives the same output for a sample in every epoch."""
    if not (megabytes and isinstance(loader, FullBatchLoader) and loader.repeats_its_samples()):
        return
    skipped = backward.skipped_epochs
    front = list(_constant_front(workflow, forwards, skipped))
    if not any(map(has_parameters, front)):
        return
    epochs = min(skipped[layer.name] for layer in front)
    idle = {gd for name, gd in backward.gds.items() if skipped[name] >= epochs}
    kept = _read_from_outside(front, [unit for unit in workflow.walk() if unit not in idle])
    if not kept:
        return
    served = np.concatenate([loader.schedule_.members[kind] for kind in (TRAIN, VALID)])
    samples = range(int(served.min()), int(served.max()) + 1)
    size = len(samples) * sum(layer.output.sample_size * layer.output.itemsize for layer in kept)
    largest_array = MAX_ELEMENTS * np.dtype(np.float32).itemsize
    limit = min(megabytes * 2**20, largest_array, workflow.device.max_allocation or math.inf)
    limit = min(workflow.peers.gather(limit))  # All processes must decide alike.
    if size > limit:
        workflow.info(
            "The frozen layers run in every epoch: their features would take %s, and the limit is %s.",
            _megabytes(size),
            _megabytes(limit),
        )
        return
    workflow.info(
        "The net starts with %s: the features are kept, in %s.",
        counted(len(front), "frozen layer"),
        _megabytes(size),
    )
    cache = FeatureCache(workflow, name="feature_cache", front=front, kept=kept, samples=samples)
    cache.link_attrs(loader, ("indices", "minibatch_indices")).insert_after(front[-1])
    gate = FeatureGate(workflow, name="feature_gate", loader=loader, cache=cache, epochs=epochs)
    gate.link_from(*front[0].links_from)
    front[0].unlink_before().link_from(gate)
    cache.gate_skip = gate.idle
    for layer in front:
        layer.gate_skip = cache.recalling


def _constant_front(
    workflow: Workflow, forwards: Mapping[str, Forward], skipped: Epochs
) -> Iterator[Forward]:
    """Yield the first layers, until one learns, is random, is gated, or does not declare itself static."""
    *_, last = forwards.values()
    for unit in forward_pass(workflow, last)[:-1]:
        if isinstance(unit, FreezeTimer):
            continue
        if forwards.get(unit.name) is not unit or not traits_of(unit).static:
            return
        assert isinstance(unit, Forward)
        is_gated = any(gate.may_be_true for gate in (unit.gate_skip, unit.gate_block))
        if is_gated or skipped[unit.name] < 2:  # The cache is first read in the second epoch.
            return
        # Dropout and batch norm have state, and give the same output twice only in evaluation mode.
        state = {name for base in type(unit).__mro__ for name in vars(base).get("STATE", ())}
        has_state = state - {"kernel_choices"} and not getattr(unit, "frozen", False)
        timer = getattr(unit.data_links.get("training"), "source", None)
        is_in_evaluation = isinstance(timer, FreezeTimer) and timer.epochs >= skipped[unit.name]
        if has_state and not is_in_evaluation:
            return
        yield unit


def _read_from_outside(front: list[Forward], units: list[Unit]) -> list[Forward]:
    """Return the layers of `front` whose output any other of `units` links to.

    The list is empty if such a unit needs more than outputs, as unpooling needs the positions of the maxima.
    """
    inside = set(front)
    linked = (getattr(unit, name) for unit in units if unit not in inside for name in unit.data_links)
    read = {value for value in linked if isinstance(value, Array)}
    for layer in front:
        results = (held for name, held in vars(layer).items() if name not in (*layer.PARAMETERS, "output"))
        if any(isinstance(held, Array) and held in read for held in results):
            return []
    return [layer for layer in front if layer.output in read]


def _megabytes(size: float) -> str:
    return f"{math.ceil(size / 2**20):,} MB"
