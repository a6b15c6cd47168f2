"""Caches the output of a net's frozen first layers, so that they need not run again in every epoch.

Frozen layers give the same features for a sample each time, unless the data is augmented. So the first epoch
stores the features in a table on the device, and later epochs skip those layers and read the table instead.
`StandardWorkflow` calls `link_feature_cache`, which adds two units around the frozen layers::

    loader > FeatureGate > frozen layers > FeatureCache > the other layers
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.kernels import Kernel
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

if TYPE_CHECKING:
    from veles_lite.znicz.standard_workflow import StandardWorkflow

DEFAULT_MEGABYTES = 1024


class FeatureCache(AcceleratedUnit):
    """Holds a table for each of `cached_layers`, with a row of that layer's output for each of `samples`.

    A run copies the minibatch's rows from the outputs to the tables. While `reading` is true, it copies them
    in the other direction, so that the later layers find the outputs as if the frozen layers had run.
    """

    step_phase = "control"

    frozen_layers: Sequence[Forward] = setting(REQUIRED, "The frozen layers at the start of the net.")
    cached_layers: Sequence[Forward] = setting(REQUIRED, "The frozen layers whose outputs other units read.")
    samples: range = setting(REQUIRED, "The indices of the training and validation samples.")
    #: The index of the sample in each row of the minibatch. It is negative for a row that is not in use.
    indices: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: The `FeatureGate` sets this flag in each step. It is also the frozen layers' ``gate_skip``.
        self.reading = Shortcut()
        self.demand("indices")

    @property
    def is_outdated(self) -> bool:
        """Whether the frozen layers' weights have been changed since features were last stored."""
        # An Array's version rises with each write, so the sum changes if any of them is written.
        return self._weights_version_ not in (None, sum(array.version for array in self._weights_))

    def init_unpickled(self) -> None:
        super().init_unpickled()
        # Attributes that end in an underscore are not pickled.
        self.sources_["feature_cache"] = {}
        self._outputs_and_tables_: list[tuple[Array, Array]] = []
        self._weights_: list[Array] = []
        self._weights_version_: int | None = None

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True  # This asks the workflow to try again later.
        self._outputs_and_tables_ = [
            (output, Array(aligned_zeros((len(self.samples), output.sample_size), output.dtype)))
            for output in (layer.output for layer in self.cached_layers)
        ]
        self.init_vectors(*(table for _, table in self._outputs_and_tables_))
        state = (getattr(layer, name) for layer in self.frozen_layers for name in layer.state_names())
        self._weights_ = [array for array in state if isinstance(array, Array)]
        return None

    def run(self) -> None:
        super().run()
        if not self.reading:
            self._weights_version_ = sum(array.version for array in self._weights_)

    def numpy_run(self) -> None:
        rows = self.indices.mem[self.indices.mem >= 0] - self.samples.start
        for output, table in self._outputs_and_tables_:
            if self.reading:
                output.assign(0)
                output.matrix[: len(rows)] = table.mem[rows]
            else:
                table.mem[rows] = output.matrix[: len(rows)]

    def ocl_init(self) -> None:
        self.build_program({"WIDTH": 1}, dtype=self.cached_layers[0].output.dtype)
        self._store_, self._load_ = self._bind_launches("store_rows"), self._bind_launches("load_rows")

    def _bind_launches(self, name: str) -> list[Kernel]:
        """Return a launch of the kernel `name` for each table."""
        return [
            over_runs(self.get_kernel(name), len(output), output.sample_size).bind_last(
                output, table, self.indices, self.samples.start, len(output), output.sample_size
            )
            for output, table in self._outputs_and_tables_
        ]

    def ocl_run(self) -> None:
        for kernel in self._load_ if self.reading else self._store_:
            kernel()

    def work(self) -> tuple[int, int]:
        return 0, sum(2 * output.nbytes for output, _ in self._outputs_and_tables_)

    def accesses(self) -> Accesses:
        return Accesses([layer.output for layer in self.cached_layers], [])

    def clear(self) -> None:
        """Prepare for a new run, which stores all features again."""
        self._weights_version_ = None
        if self.peers.size > 1:  # `exchange_rows` sums the processes' tables, so unset rows must be 0.
            for _, table in self._outputs_and_tables_:
                table.assign(0)

    def exchange_rows(self) -> None:
        """Give each process the rows of the others, since shuffling will serve it their samples."""
        if self.peers.size > 1:
            for _, table in self._outputs_and_tables_:
                table.map_write()
                self.peers.sum(table.mem)


class FeatureGate(Unit):
    """Decides in each step whether the cache is written, read or bypassed.

    The first epoch writes it, and later epochs read it. It is bypassed for the test set, after a frozen layer
    has begun to learn, and after its weights were changed from outside.

    Snapshots do not hold the cache, so a resumed run has to fill it again. Rounding may depend on a sample's
    row in its minibatch, so the gate repeats the minibatches of the first epoch, which gives the same bits.
    """

    step_phase = "control"

    loader: FullBatchLoader = setting(REQUIRED, "The loader whose samples are cached.")
    cache: FeatureCache = setting(REQUIRED, "The cache that the gate steers.")
    epochs: float = setting(REQUIRED, "For how many epochs all of the cache's layers are frozen.")

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: Whether this step leaves the cache alone. A Bool is a shared flag, set with ``<<=``.
        self.is_bypassed = Bool()

    def run(self) -> None:
        position = self.loader.position_
        reading: Bool = self.cache.reading
        self.is_bypassed <<= position.kind == TEST or position.epoch > self.epochs or self.cache.is_outdated
        reading <<= False
        if self.is_bypassed:
            return
        if position.epoch == 1:
            self._missing_.pop(position, None)  # The cache is about to store this minibatch.
        else:
            if not self._is_complete_:
                self._fill_missing(position)
            reading <<= True

    def before_run(self) -> None:
        """Empty the cache, since weights may be changed between two runs without leaving a trace."""
        self.cache.clear()
        #: The minibatches whose features are not stored yet. The dict serves as an ordered set.
        self._missing_ = dict.fromkeys(self._first_epoch_minibatches())
        self._is_complete_ = False

    def _first_epoch_minibatches(self) -> Iterator[Position]:
        """Yield the position of each training and validation minibatch of the first epoch."""
        for kind in (kind for kind in (TRAIN, VALID) if self.loader.class_lengths[kind]):
            position = Position(kind, epoch=1, offset=0)
            while position.epoch == 1:
                yield position
                position = self.loader.schedule_.next_of_kind(position)

    def _fill_missing(self, current: Position) -> None:
        """Compute the features that this run has not seen, then serve the `current` minibatch again."""
        if self._missing_:
            self.info("Computing the features of %s minibatches again.", f"{len(self._missing_):,}")
            for position in self._missing_:
                self.loader.serve_at(position)
                for unit in (*self.cache.frozen_layers, self.cache):
                    unit.run()
                self.cache.device.sync()  # Otherwise an interrupt would wait for the whole queue.
            self.loader.serve_at(current)
        self.cache.exchange_rows()
        self._is_complete_ = True


def link_feature_cache(
    workflow: StandardWorkflow,
    loader: Unit,
    forwards: Mapping[str, Forward],
    backward: BackwardPass,
    megabytes: float,
) -> None:
    """Add a cache to `workflow`, if it has frozen first layers whose features fit into `megabytes`."""
    if not (megabytes and isinstance(loader, FullBatchLoader) and loader.repeats_its_samples()):
        return
    no_gradient_epochs = backward.skipped_epochs
    frozen_layers = list(_cacheable_layers(workflow, forwards, no_gradient_epochs))
    if not any(map(has_parameters, frozen_layers)):  # Layers without weights are not worth caching.
        return
    epochs = min(no_gradient_epochs[layer.name] for layer in frozen_layers)
    # Gradient units that are skipped for as long as the cache is in use do not count as readers.
    skipped_gds = {gd for name, gd in backward.gds.items() if no_gradient_epochs[name] >= epochs}
    readers = [unit for unit in workflow.walk() if unit not in skipped_gds]
    cached_layers = _layers_to_cache(frozen_layers, readers)
    if not cached_layers:
        return
    served = np.concatenate([loader.schedule_.members[kind] for kind in (TRAIN, VALID)])
    samples = range(int(served.min()), int(served.max()) + 1)
    size = len(samples) * sum(layer.output.sample_size * layer.output.itemsize for layer in cached_layers)
    largest_array = MAX_ELEMENTS * np.dtype(np.float32).itemsize
    limit = min(megabytes * 2**20, largest_array, workflow.device.max_allocation or math.inf)
    limit = min(workflow.peers.gather(limit))  # All processes must decide alike.
    if size > limit:
        workflow.info(
            "The frozen layers run in every epoch: their features would take %s, and the limit is %s.",
            _format_megabytes(size),
            _format_megabytes(limit),
        )
        return
    workflow.info(
        "The net starts with %s: the features are kept, in %s.",
        counted(len(frozen_layers), "frozen layer"),
        _format_megabytes(size),
    )
    cache = FeatureCache(
        workflow,
        name="feature_cache",
        frozen_layers=frozen_layers,
        cached_layers=cached_layers,
        samples=samples,
    )
    cache.link_attrs(loader, ("indices", "minibatch_indices")).insert_after(frozen_layers[-1])
    gate = FeatureGate(workflow, name="feature_gate", loader=loader, cache=cache, epochs=epochs)
    gate.link_from(*frozen_layers[0].links_from)
    frozen_layers[0].unlink_before().link_from(gate)
    cache.gate_skip = gate.is_bypassed
    for layer in frozen_layers:
        layer.gate_skip = cache.reading


def _cacheable_layers(
    workflow: Workflow, forwards: Mapping[str, Forward], no_gradient_epochs: Epochs
) -> Iterator[Forward]:
    """Yield the net's first layers, as long as their output for a sample is the same in every epoch."""
    *_, last = forwards.values()
    for unit in forward_pass(workflow, last)[:-1]:  # The last layer always runs.
        if isinstance(unit, FreezeTimer):
            continue
        # The cache ends at a user's unit, or at a layer without the trait `static`. Either may do anything.
        if forwards.get(unit.name) is not unit or not traits_of(unit).static:
            return
        assert isinstance(unit, Forward)
        is_gated = any(gate.may_be_true for gate in (unit.gate_skip, unit.gate_block))
        if is_gated or no_gradient_epochs[unit.name] < 2:  # The cache is first read in the second epoch.
            return
        if _changes_in_training(unit) and not _is_in_evaluation_mode(unit, no_gradient_epochs[unit.name]):
            return
        yield unit


def _changes_in_training(layer: Forward) -> bool:
    """Return whether `layer` has state that a forward pass changes, as dropout and batch norm have."""
    state = {name for base in type(layer).__mro__ for name in vars(base).get("STATE", ())}
    state.discard("kernel_choices")  # These are made once, when the layer is initialized.
    return bool(state) and not getattr(layer, "frozen", False)


def _is_in_evaluation_mode(layer: Forward, epochs: float) -> bool:
    """Return whether a `FreezeTimer` keeps `layer` in evaluation mode for the first `epochs`."""
    timer = getattr(layer.data_links.get("training"), "source", None)
    return isinstance(timer, FreezeTimer) and timer.epochs >= epochs


def _layers_to_cache(frozen_layers: list[Forward], units: list[Unit]) -> list[Forward]:
    """Return the frozen layers whose output is read by one of `units` that is not a frozen layer itself.

    Only outputs can be cached. So the list is empty if such a unit reads another result of a frozen layer,
    as unpooling reads the positions of a pooling layer's maxima.
    """
    inside = set(frozen_layers)
    linked = (getattr(unit, name) for unit in units if unit not in inside for name in unit.data_links)
    read = {value for value in linked if isinstance(value, Array)}
    for layer in frozen_layers:
        results = (value for name, value in vars(layer).items() if name not in (*layer.PARAMETERS, "output"))
        if any(isinstance(value, Array) and value in read for value in results):
            return []
    return [layer for layer in frozen_layers if layer.output in read]


def _format_megabytes(size: float) -> str:
    return f"{math.ceil(size / 2**20):,} MB"
