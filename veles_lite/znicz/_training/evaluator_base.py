"""What all evaluators share: records of each sample on the device, and their sums on the host."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import Device
from veles_lite.error import UserError
from veles_lite.memory import Array
from veles_lite.workflow import Workflow
from veles_lite.znicz._training.nan_finder import NanFinder
from veles_lite.znicz.forward_base import require_real

# Fetching records waits for the device, so it happens only when there is no room for more, or when slow
# steps would otherwise hide a NaN for long.
_MOST_WAITING_STEPS = 128
_FEWEST_WAITING_STEPS = 8
_SECONDS_BETWEEN_FETCHES = 1.0
_STEP_LOSSES_KEPT = 10_000


class DivergenceError(UserError):
    """The loss is no longer a finite number."""


@dataclasses.dataclass(frozen=True)
class Score:
    """How a net did on some samples. Only classifiers have an accuracy and a confusion matrix."""

    samples: int
    loss: float
    accuracy: float | None = None
    #: Counts, as ``[true, predicted]``.
    confusion_matrix: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)


class EvaluatorBase(AcceleratedUnit):
    """Writes `err_output`, the loss's gradient at `output`, and adds up a `Score` until `take_score`.

    `batch_size`, `total_batch_size` and `training` are meant to be linked from the loader.
    """

    STATE: ClassVar[tuple[str, ...]] = ("_samples", "_loss_sum", "_training_steps")
    view_group = "EVALUATOR"

    output: Array
    _records_: Array

    def __init__(self, workflow: Workflow | None, *, mean: bool = True, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.mean = mean
        self.err_output = Array(shallow_pickle=True)
        self.batch_size: int | None = None
        self.total_batch_size: int | None = None
        self.training: Any = True
        self._samples = self._training_steps = 0
        self._loss_sum = 0.0
        self._step_losses: deque[float] = deque(maxlen=_STEP_LOSSES_KEPT)
        self.demand("output")

    def init_unpickled(self) -> None:
        super().init_unpickled()
        self.sources_["evaluator"] = self.sources_["nan_finder"] = {}
        self._nan_finder_: Any = None
        #: For each step whose records are still on the device, whether it trained.
        self._waiting_: list[bool] = []
        self._fetched_at_ = perf_counter()
        #: Set by a unit that waits for the other processes anyway, so that a step has one such wait.
        self._is_fetched_after_backward_ = False

    @property
    def running_loss(self) -> float | None:
        """The mean loss since `take_score`, as far as it is known without waiting for the device."""
        return self._loss_sum / self._samples if self._samples else None

    @property
    def step_losses(self) -> list[float]:
        """The mean loss of each of the last 10,000 training steps. It waits for the device."""
        self._fetch()
        return list(self._step_losses)

    def take_score(self) -> Score:
        """The score of all samples since the last call, over all processes. It waits for the device."""
        self._fetch()
        score = self._score()
        self._clear()
        return score

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self._fetch()
        self._nan_finder_ = None
        require_real(self, "output", self.output)
        self.allocate("err_output", self.output.shape, self.output.dtype)
        # Processes exchange every step's records, so that each holds the whole state at any time.
        steps = _MOST_WAITING_STEPS if self.peers.size == 1 else 1
        self.allocate("_records_", (steps, len(self.output), self._field_count()), self.output.dtype)
        return None

    def run(self) -> None:
        if len(self._waiting_) == len(self._records_):
            self._fetch()
        self._backend_run_()
        # Made at the first run, when the gradient units have their arrays too.
        self._nan_finder_ = self._nan_finder_ or NanFinder(self)
        self._nan_finder_.look(len(self._waiting_), self._batch()[0])
        self._waiting_.append(bool(self.training))
        if self._is_fetched_after_backward_ and self.training:
            return
        count = len(self._waiting_)
        if count == len(self._records_) or (
            count >= _FEWEST_WAITING_STEPS and perf_counter() - self._fetched_at_ > _SECONDS_BETWEEN_FETCHES
        ):
            self._fetch()

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.output.nbytes

    def get_state(self) -> dict[str, Any]:
        self._fetch()
        return super().get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._waiting_.clear()
        super().set_state(state)

    def __getstate__(self) -> dict[str, Any]:
        self._fetch()
        return super().__getstate__()

    def _field_count(self) -> int:
        """The length of a sample's record. Its first field is negative where the row does not count."""
        raise NotImplementedError

    def _tally(self, records: np.ndarray) -> np.ndarray:
        """Add ``(steps, rows, fields)`` records to the subclass's own sums, and return each row's loss."""
        raise NotImplementedError

    def _score(self) -> Score:
        return Score(self._samples, self.running_loss or 0.0)

    def _clear(self) -> None:
        self._samples, self._loss_sum = 0, 0.0

    def _batch(self) -> tuple[int, float]:
        """How many rows hold samples, and what their gradients are multiplied by."""
        size = self.batch_size
        if size is None:
            size = len(self.output)
        return size, 1 / (self.total_batch_size or size or 1) if self.mean else 1.0

    def _blank_records(self) -> np.ndarray:
        """This step's records, for `numpy_run` to fill."""
        self._records_.map_write()
        records = self._records_[len(self._waiting_)]
        records[:, 0], records[:, 1:] = -1, 0
        return records

    def _fetch(self) -> None:
        if not self._waiting_:
            return
        waiting, self._waiting_ = self._waiting_, []
        own = self._records_[: len(waiting)].astype(np.float64)
        records = own if self.peers.size == 1 else np.concatenate(self.peers.gather(own), axis=1)
        losses, counts = self._tally(records).sum(axis=1), (records[..., 0] >= 0).sum(axis=1)
        # Adding step by step makes the sum the same whenever the records are fetched.
        for training, loss, count in zip(waiting, losses.tolist(), counts.tolist(), strict=True):
            self._training_steps += training
            if loss - loss != 0:
                raise DivergenceError(self._divergence(loss, training))
            self._loss_sum += loss
            self._samples += count
            if training:
                self._step_losses.append(loss / max(count, 1))
        self._fetched_at_ = perf_counter()

    def _divergence(self, loss: float, training: bool) -> str:
        what = "NaN" if np.isnan(loss) else "infinite"
        when = f"{'at' if training else 'in evaluation after'} training step {self._training_steps}"
        return (
            f"The loss turned {what} {when}, so the run has stopped. {self._nan_finder_.verdict()} "
            "Lower learning_rate, normalise the data or look for NaN in it, or clip gradients with "
            'updater_config={"clip_norm": 1}.'
        )
