"""What a net's frozen front gives for each sample, computed in the first epoch and recalled after it::

loader > feature_gate > the front, skipped while recalling > feature_cache > the other layers
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import AcceleratedUnit, INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.loader import TEST, TRAIN, VALID, FullBatchLoader
from veles_lite.loader.pipeline.kernels import over_runs
from veles_lite.loader.schedule import Position
from veles_lite.memory import MAX_ELEMENTS, Array, aligned_zeros
from veles_lite.mutable import Bool
from veles_lite.net.layer import Accesses
from veles_lite.support.origin import is_built_in
from veles_lite.support.text import counted
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.training.freezing import Epochs, Wait
from veles_lite.znicz.training.live_net import Shortcut, forward_pass

USUAL_MEGABYTES = 1024


@implementer(IOpenCLUnit, INumpyUnit)
class FeatureCache(AcceleratedUnit):
    """Keeps the outputs of the `kept` layers of `front` by sample. While `recalling`, writes them back."""

    indices: Array

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        front: Sequence[Forward],
        kept: Sequence[Forward],
        samples: range,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.front, self.kept, self.samples = list(front), list(kept), samples
        self.recalling = Shortcut()
        self.demand("indices")

    @property
    def is_outdated(self) -> bool:
        """Whether something has written to the front's weights since it last ran."""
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
        places = self.indices.mem[self.indices.mem >= 0] - self.samples.start
        for batch, table in self._tables_:
            if self.recalling:
                batch.assign(0)
                batch.matrix[: len(places)] = table.mem[places]
            else:
                table.mem[places] = batch.matrix[: len(places)]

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
        self._version_ = None
        for _, table in self._tables_ if self.peers.size > 1 else ():  # Only `share` reads unwritten rows.
            table.assign(0)

    def share(self) -> None:
        """Give each process the rows of the others, whose samples it will be served later."""
        for _, table in self._tables_ if self.peers.size > 1 else ():
            table.map_write()
            self.peers.sum(table.mem)


class FeatureGate(Unit):
    """Decides whether a step computes the front and keeps the result, recalls it, or leaves the cache be.

    Rounding may depend on a sample's row, so features always come from the first epoch's minibatches. A run
    that is resumed computes those again, and so goes on to the bit with no features in its snapshot.
    """

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        loader: FullBatchLoader,
        cache: FeatureCache,
        epochs: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.loader, self.cache, self.epochs = loader, cache, epochs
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
        """Weights may have been changed since the last run, in ways that leave no trace."""
        self.cache.forget()
        self._missing_ = dict.fromkeys(self._first_epoch())
        self._is_complete_ = False

    def _first_epoch(self) -> Iterator[Position]:
        for kind in (kind for kind in (TRAIN, VALID) if self.loader.class_lengths[kind]):
            position = Position(kind, 1, 0)
            while position.epoch == 1:
                yield position
                position = self.loader.schedule_.next_of_kind(position)

    def _complete(self, present: Position) -> None:
        if self._missing_:
            self.info("Computing the features of %s minibatches again.", f"{len(self._missing_):,}")
            for position in self._missing_:
                self.loader.serve_at(position)
                for unit in (*self.cache.front, self.cache):
                    unit.run()
                self.cache.device.sync()  # Or an interrupt would wait for the whole queue.
            self.loader.serve_at(present)
        self.cache.share()
        self._is_complete_ = True


def link_feature_cache(
    workflow: Any, names: Mapping[Unit, str], spared: Epochs, gds: Mapping[str, Unit], megabytes: float
) -> None:
    """Add the cache, if the front of the workflow's net gives the same for a sample in every epoch.

    `names` are those of the layers, and `spared` says for how long each needs no gradient.
    """
    loader = workflow.loader
    if not (megabytes and isinstance(loader, FullBatchLoader) and loader.repeats_its_samples()):
        return
    front = list(_steady_front(workflow, names, spared))
    if not any(getattr(layer, name) for layer in front for name in layer.PARAMETERS):
        return
    epochs = min(spared[names[layer]] for layer in front)
    resting = {gd for name, gd in gds.items() if spared[name] >= epochs}
    kept = _read_from_outside(front, [unit for unit in workflow.walk() if unit not in resting])
    if not kept:
        return
    served = np.concatenate([loader.schedule_.members[kind] for kind in (TRAIN, VALID)])
    samples = range(int(served.min()), int(served.max()) + 1)
    size = len(samples) * sum(layer.output.sample_size * layer.output.itemsize for layer in kept)
    room = min(megabytes * 2**20, MAX_ELEMENTS * 4, workflow.device.max_allocation or math.inf)
    if size > (room := min(workflow.peers.gather(room))):
        workflow.info(
            "The frozen layers run in every epoch: their features would take %s, and the limit is %s.",
            *map(_megabytes, (size, room)),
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


def _steady_front(workflow: Any, names: Mapping[Unit, str], spared: Epochs) -> Iterator[Forward]:
    """The first layers, as far as they neither learn nor draw, and no unit or gate of the user's meddles."""
    for unit in forward_pass(workflow, workflow.forwards[-1])[:-1]:
        if isinstance(unit, Wait):
            continue
        is_gated = any(gate or gate._source is not None for gate in (unit.gate_skip, unit.gate_block))
        if unit not in names or not is_built_in(type(unit)) or is_gated or spared[names[unit]] < 2:
            return
        assert isinstance(unit, Forward)
        wait = getattr(unit.data_links.get("training"), "source", None)
        is_resting = isinstance(wait, Wait) and wait.epochs >= spared[names[unit]]
        # A layer that draws counts its steps, and one that measures its input keeps what it found.
        has_memory = {name for base in type(unit).__mro__ for name in vars(base).get("STATE", ())} - {
            "kernel_choices"
        } and not getattr(unit, "frozen", False)
        if has_memory and not is_resting:
            return
        yield unit


def _read_from_outside(front: list[Forward], units: list[Unit]) -> list[Forward]:
    """The layers whose output another unit links to; none, if one needs more of them, such as offsets."""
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
