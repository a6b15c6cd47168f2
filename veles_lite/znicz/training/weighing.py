"""Makes the weighted mean of a minibatch out of each row's own loss and gradient: ``weighing.cl``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from veles_lite.memory import Array, aligned_zeros

if TYPE_CHECKING:
    from veles_lite.znicz.training.evaluator_base import EvaluatorBase

#: The first fields of a row's record. A row's mass is what it counts for by its labels, and is negative
#: where it does not count at all. Its loss is the sum that the mass divides.
MASS, WEIGHT, LOSS = range(3)


class Weighing:
    """Follows each run of `evaluator`. `losses` and `masses` are its Arrays of those, if it has any."""

    def __init__(self, evaluator: EvaluatorBase, losses: Array | None, masses: Array | None) -> None:
        self._evaluator, self._losses, self._masses = evaluator, losses, masses
        self._weights, self._indices = evaluator.sample_weights or None, evaluator.indices or None
        #: The sum of weight times mass, over all processes.
        self.total = Array(aligned_zeros(1, evaluator.output.dtype))
        self.divides = evaluator.mean and evaluator._has_weights
        if evaluator.device.backend != "ocl":
            return
        records, errors, rows = evaluator._records_, evaluator.err_output, len(evaluator.output)
        program, fields = evaluator._build_aside("weighing"), records.shape[2]
        self._weigh = program.kernel("weigh_rows").in_groups(1, rows)
        self._weigh.bind_last(rows, fields, losses, masses, self._weights, self._indices, records, self.total)
        self._scale = program.kernel("scale_errors")
        self._scale.spread(
            *((rows, errors.sample_size) if evaluator.device.profile == "cpu" else (errors.size,))
        )
        self._scale.bind_last(
            rows, fields, errors.sample_size, records, self.total if self.divides else None, errors
        )

    def __call__(self, slot: int, size: int, scale: float) -> None:
        """`scale` is for a mean in which all samples count alike."""
        evaluator = self._evaluator
        on_device = evaluator.device.backend == "ocl"
        (self._weigh if on_device else self._numpy_weigh)(slot, size)
        if self.divides and evaluator.peers.size > 1:
            self.total.map_write()
            evaluator.peers.sum(self.total.mem)
        (self._scale if on_device else self._numpy_scale)(slot, scale)

    def _numpy_weigh(self, slot: int, size: int) -> None:
        self._evaluator._records_.map_write()
        records = self._evaluator._records_[slot]
        if self._losses is not None:
            records[:, MASS], records[:, LOSS] = -1, 0
            records[:size, MASS] = 1 if self._masses is None else self._masses[:size]
            records[:size, LOSS] = self._losses[:size]
        rows = np.flatnonzero(records[:, MASS] >= 0)
        places = rows if self._indices is None else self._indices[rows]
        records[:, WEIGHT] = 0
        records[rows, WEIGHT] = 1 if self._weights is None else self._weights[places]
        self.total.assign(records[:, MASS] @ records[:, WEIGHT])

    def _numpy_scale(self, slot: int, scale: float) -> None:
        errors, weights = self._evaluator.err_output, self._evaluator._records_[slot][:, WEIGHT, None]
        if self.divides:
            scale = 1 / total if (total := self.total[0]) > 0 else 0
        with np.errstate(invalid="ignore"):
            errors.assign(
                np.where(weights * scale == 0, 0, errors.matrix * (weights * scale)).reshape(errors.shape)
            )
