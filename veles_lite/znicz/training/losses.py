"""The base of users' evaluators, and the losses that are a formula of each output and its target."""

from __future__ import annotations

from typing import Any

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.support.ranges import require_number
from veles_lite.tasks import Task
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.derivatives import gradients
from veles_lite.znicz.compute.formula.kernels import Map, Sum
from veles_lite.znicz.compute.formula.parsing import parse
from veles_lite.znicz.forward_base import store_rows
from veles_lite.znicz.training import class_weights as weighting
from veles_lite.znicz.training.evaluator_base import EvaluatorBase
from veles_lite.znicz.training.weighing import Weighing


class Evaluator(EvaluatorBase):
    """The base of a loss of your own: write each row's loss to `losses`, and its gradient to `err_output`.

    Both may be anything in spare rows. The mean, the samples' weights and the processes are seen to.
    ``TARGETS`` names the task. The loader serves `labels` for ``"labels"``, and else `target`. Where the
    task has an activation, `output` holds logits.
    """

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.losses = Array(shallow_pickle=True)
        self._masses = Array(shallow_pickle=True)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate("losses", self.output.shape[:1], self.output.dtype)
        return None

    def _make_weighing(self) -> Weighing:
        return Weighing(self, self.losses, self._masses or None)


@implementer(IOpenCLUnit, INumpyUnit)
class EvaluatorFormula(Evaluator):
    """The mean of a `formula` in ``y``, an output, and ``target``. Its gradient is derived from it."""

    def __init__(self, workflow: Workflow | None, *, formula: str, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.formula = formula
        if "y" not in terms.names_in([self._term()]):
            raise ConfigError(f"The formula of {self} does not use y, the net's output.")

    def numpy_run(self) -> None:
        size, shape = self._batch()[0], self._shape()
        values = {
            name: array.mem.reshape(-1, *shape[1:])[:size]
            for name, array in self._operands().items()
            if name != "yes"
        }
        values |= {"yes": self._class_weights.mem} if self._class_weights else {}
        results = terms.evaluate(self._terms(), values, self.output.dtype)
        losses, errors = (np.broadcast_to(each, (size, *shape[1:])) for each in results)
        store_rows(self.losses, losses.sum((1, 2), np.float64))
        store_rows(self.err_output, errors)

    def ocl_init(self) -> None:
        (loss, slope), shape = self._terms(), self._shape()
        shapes = {"y": shape, "target": shape, "yes": (1, 1, shape[2])}
        self._map_, self._sum_ = (
            Map(self, [slope], shapes, shape),
            Sum(self, loss, shapes, shape, (shape[0], 1, 1)),
        )

    def ocl_run(self) -> None:
        size, operands = self._batch()[0], self._operands()
        self._map_(operands, self.err_output, samples=size)
        self._sum_(operands, self.losses, size, True)

    @classmethod
    def _serves(cls, task: type[Task]) -> bool:
        """A bare formula may apply any activation itself, as long as each output has a target."""
        is_elementwise = not (task.HAS_LABELS or task.PER_PIXEL)
        return super()._serves(task) or (cls is EvaluatorFormula and is_elementwise)

    def _term(self) -> terms.Term:
        return parse(self.formula, ("y", "target"), self)

    def _terms(self) -> list[terms.Term]:
        """A value's share of its row's loss, and the slope of that."""
        share, term = terms.number(1 / self.output.sample_size), self._term()
        return [terms.call("*", term, share), *gradients(term, ["y"], share)]

    def _shape(self) -> tuple[int, int, int]:
        last = self._scorer_.shape[-1]
        return len(self.output), self.output.sample_size // last, last

    def _operands(self) -> dict[str, Array]:
        return {"y": self.output, "target": self.target, "yes": self._class_weights}


class EvaluatorL1(EvaluatorFormula):
    """The mean absolute difference of `output` and `target`."""

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, formula="abs(y - target)", **kwargs)


class EvaluatorHuber(EvaluatorFormula):
    """Half the squared difference of `output` and `target`, which from `delta` on grows only linearly."""

    def __init__(self, workflow: Workflow | None, *, delta: float = 1.0, **kwargs: Any) -> None:
        require_number("the Huber loss", "delta", delta, above=True)
        self.delta = delta = float(delta)
        near = f"clip(y - target, {-delta!r}, {delta!r})"
        super().__init__(workflow, formula=f"detach({near}) * (y - target - detach({near}) / 2)", **kwargs)


class EvaluatorBinary(EvaluatorFormula):
    """Cross-entropy of the logits in `output` against one or many answers of yes (1) or no (0) in `target`.

    `class_weights` weigh each yes beside its no. Without a `threshold`, one is chosen on the validation set.
    """

    TARGETS = "tags"

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        class_weights: Any = None,
        threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, formula="target * softplus(-y) + (1 - target) * softplus(y)", **kwargs)
        self.class_weights, self.threshold = class_weights, threshold

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        count, setting, shares = self._scorer_.shape[-1], self.class_weights, self._scorer_.tally.usual
        names = self._names(max(2, count))
        if count > 1:
            weights = weighting.for_tags(self, setting, names, shares)
        else:
            setting = (
                [1, *np.ravel(setting)]
                if np.shape(setting) in ((), (1,)) and _is_number(setting)
                else setting
            )
            both = weighting.for_classes(
                self, setting, names, shares, is_softened=self.output.sample_size > 1
            )
            if both is not None and not both[0]:
                raise ConfigError(f"class_weights of {self} cannot give no the weight 0.")
            weights, names = None if both is None else both[1:] / both[0], names[1:]
        self._set_class_weights(weights)
        self.facts = [] if weights is None else [weighting.in_words(setting, names, weights)]
        return None

    @property
    def _has_weights(self) -> bool:
        """As in PyTorch, the weight of yes does not count in the mean's divisor."""
        return bool(self.sample_weights)

    def _term(self) -> terms.Term:
        return parse(
            f"yes * {self.formula}" if self._class_weights else self.formula, ("y", "target", "yes"), self
        )


def _is_number(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "uif"
