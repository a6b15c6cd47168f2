"""Finds the fastest correct way to compute a pass on this device."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from veles_lite.memory import Array
from veles_lite.znicz.compute.product import passes, reference
from veles_lite.znicz.compute.product.stages import Choice, Task

_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}
_ROUNDS = 7
_ROUND_SECONDS = 0.005
#: A rival has to win by more than timings swing.
_MARGIN = 0.97


class Outcome(NamedTuple):
    winner: Choice | None
    seconds: float
    default_seconds: float | None
    rejected: list[Choice]


def shortlist(task: Task, algorithm: str, count: int) -> list[Choice]:
    """The default and up to ``count - 1`` rivals, taken from each algorithm in turn."""
    families = defaultdict(list)
    for choice in passes.allowed_choices(task, algorithm):
        on_gpu = (choice.chunk, choice.splits > 1) if choice.side else ()
        families[choice.algorithm, choice.points, choice.width, on_gpu].append(choice)
    return list(filter(None, itertools.chain(*itertools.zip_longest(*families.values()))))[:count]


def tune(task: Task, choices: list[Choice]) -> Outcome:
    """Check `choices` against NumPy, time the correct ones in alternating rounds, and remember the best."""
    g, rng = task.geometry, np.random.default_rng(0)
    shapes = {
        "forward": (g.input_shape, g.weights_shape),
        "transposed": (g.output_shape, g.weights_shape),
        "gradient": (g.input_shape, g.output_shape),
    }[task.kind]
    scales = 1, 1 if task.kind == "gradient" else g.depth**-0.5
    operands = [
        (rng.standard_normal(s) * k).astype(task.operand) for s, k in zip(shapes, scales, strict=True)
    ]
    expected = task.activation.value(getattr(reference, task.kind)(g, *(o.astype(float) for o in operands)))
    first, second = (Array(operand.astype(task.dtype)) for operand in operands)
    result = Array(np.empty(expected.shape, task.dtype))
    arguments = (first, second, result) if task.kind == "gradient" else (first, second, None, result)

    def seconds(run: Callable[..., None], repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            first.unmap()  # Marks the operands as changed, as they are in every training step.
            second.unmap()
            run(*arguments)
        task.device.sync()
        return (time.perf_counter() - started) / repeats

    correct = {}
    for choice in choices:
        run = passes.build(task, choice)
        result.assign(np.nan)
        seconds(run, 1)
        if np.abs(result.mem - expected).max() <= _TOLERANCE[task.dtype.name] * np.abs(expected).max():
            correct[choice] = run, max(1, round(_ROUND_SECONDS / seconds(run, 1)))
    rejected = [choice for choice in choices if choice not in correct]
    if not correct:
        return Outcome(None, 0, None, rejected)
    rounds = [[seconds(*timing) for timing in correct.values()] for _ in range(_ROUNDS)]
    times = dict(zip(correct, np.median(rounds, axis=0).tolist(), strict=True))
    winner = min(times, key=lambda choice: times[choice] * (_MARGIN if choice == choices[0] else 1))
    passes.remember(task, winner)
    return Outcome(winner, times[winner], times.get(choices[0]), rejected)
