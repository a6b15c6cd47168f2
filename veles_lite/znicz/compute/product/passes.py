"""Chooses how each pass is computed, builds it, and tunes the choice by timing the candidates.

A pass is one of a layer's three products: its output, its input's gradient or its weights' gradient. See the
package's docstring.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.support.files import cache_folder, replacing
from veles_lite.znicz.compute.product import depthwise, direct, winograd
from veles_lite.znicz.compute.product.candidates import MOST_GPU_SPLITS, candidates
from veles_lite.znicz.compute.product.geometry import Geometry
from veles_lite.znicz.compute.product.spec import Choice, Launcher, PassSpec, rounded

#: The module that implements each algorithm. ``"thin"`` is a variant of ``"direct"`` for the weights'
#: gradient of a layer with few channels. ``"overlap"`` is ``"winograd"``'s variant for the input's gradient.
ALGORITHMS = {
    "direct": direct,
    "thin": direct,
    "winograd": winograd,
    "overlap": winograd,
    "depthwise": depthwise,
}


class _Variant(NamedTuple):
    """An algorithm that serves only the pass `kind`. The other two passes then use `fallback`."""

    kind: str
    fallback: str


_VARIANTS = {"thin": _Variant("gradient", "direct"), "overlap": _Variant("transposed", "winograd")}

#: How far a tuned kernel's result may be from NumPy's, as a fraction of the largest value.
_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}
_TOLERANCE_IN_PAIRS = 2**-8
#: A candidate is timed in this many rounds of about this length, and the median counts.
_TUNING_ROUNDS, _ROUND_SECONDS = 7, 0.005
#: The default's time is multiplied by this, so that another choice cannot win by the noise of timing alone.
_DEFAULT_ADVANTAGE = 0.97
#: The same for floating point against 16 bits, which must be clearly quicker to be worth their rounding.
_FLOAT_ADVANTAGE = 0.87
#: The dense layer by which the arithmetics are compared.
_TYPICAL_PRODUCT = Geometry(768, 384, 384)

#: For each Array of weights that is kept packed, the `Choice.columns` of the first pass that packed it.
_FIRST_COLUMNS: WeakKeyDictionary[Array, int] = WeakKeyDictionary()
#: For weights below this size, a second packed copy is cheap. So each pass takes its best register block.
_LEAST_SHARED_BYTES = 256 * 1024


def build(spec: PassSpec, choice: Choice) -> Launcher:
    """Build the kernels of a pass, and return the function that launches them.

    For the filters' gradient, the function takes (images, errors, result). For the other two passes it takes
    (source, weights, bias or None, result), and then an addend if `takes_addend` says so.
    """
    module = ALGORITHMS[choice.algorithm]
    return module.build_gradient(spec, choice) if spec.kind == "gradient" else module.build(spec, choice)


def takes_addend(spec: PassSpec, algorithm: str) -> bool:
    """Whether the pass can add another Array, such as a residual connection, to its result.

    With ``"auto"``, the algorithm is not known yet, so this is true only if every possible one can add.
    """
    if algorithm != "auto":
        return _algorithm_for(spec.kind, algorithm) in ("direct", "winograd")
    may_overlap = spec.kind == "transposed" and winograd.applies(spec)
    return not (depthwise.applies(spec) or may_overlap)


def choose(spec: PassSpec, algorithm: str = "auto", recorded: Mapping[str, Any] | None = None) -> Choice:
    """Return the choice that a snapshot `recorded`, or else the tuned one, or else the best estimate."""
    allowed = allowed_choices(spec, algorithm)
    return (
        _stored_choice(spec, allowed, recorded)
        or _stored_choice(spec, allowed, _read_tuning_record(spec))
        or _estimated_choice(spec, _in_quickest_form(spec, allowed))
    )


def ranked_choices(spec: PassSpec, algorithm: str) -> list[Choice]:
    """Return the choices that are worth taking without tuning, the cheapest first."""
    return _in_quickest_form(spec, allowed_choices(spec, algorithm))


def _in_quickest_form(spec: PassSpec, choices: list[Choice]) -> list[Choice]:
    """Return the `choices` that are in floating point, or in the form that is the quickest on the device.

    Some processors have an instruction for pairs, and are no quicker with it. So one typical product is
    timed in each form, once for each device.
    """
    if not any(choice.is_in_pairs for choice in choices):
        return choices
    typical = PassSpec(spec.unit, "forward", _TYPICAL_PRODUCT, spec.dtype, spec.precision)
    allowed = allowed_choices(typical, "direct")
    if (best := _stored_choice(typical, allowed, _read_tuning_record(typical))) is None:
        forms = {choice.form: choice for choice in reversed(allowed)}
        default = next(choice for choice in allowed if not choice.is_in_pairs)
        rivals = [choice for choice in forms.values() if choice.is_in_pairs]
        best = tune(typical, [default, *rivals], _FLOAT_ADVANTAGE).winner or default
    return [choice for choice in choices if not choice.is_in_pairs or choice.form == best.form]


def _estimated_choice(spec: PassSpec, allowed: list[Choice]) -> Choice:
    """Return the cheapest choice, or one with another register block if that spares a packed copy.

    Passes of several batch sizes share a packed copy of their weights if their panels are equally wide. So
    the first pass over some weights sets that width for the later ones. The register block does not change
    the order of any sum, so the results do not depend on which pass came first.
    """
    best, weights = allowed[0], spec.weights
    if weights is None or not spec.keeps_packed_weights or best.is_gpu_product:
        return best
    if weights.nbytes < _LEAST_SHARED_BYTES:
        return best
    columns = _FIRST_COLUMNS.setdefault(weights, best.columns)

    def can_replace_best(choice: Choice) -> bool:
        # Winograd's chunk is a multiple of the block's rows, so it may change with them. The direct product's
        # chunk must not, since that would change the rounding.
        chunk = choice.chunk if best.is_winograd else best.chunk
        return choice == best.changed(rows=choice.rows, columns=columns, chunk=chunk)

    return next(filter(can_replace_best, allowed), best)


def allowed_choices(spec: PassSpec, algorithm: str) -> list[Choice]:
    """Return the candidates that a layer's setting `algorithm` allows, the cheapest first."""
    possible_choices, algorithm = candidates(spec), _algorithm_for(spec.kind, algorithm)
    allowed = [choice for choice in possible_choices if algorithm in ("auto", choice.algorithm)]
    if not allowed:
        possible = ", ".join(sorted({repr(choice.algorithm) for choice in possible_choices}))
        raise ConfigError(
            f"{spec.unit} cannot use the algorithm {algorithm!r} with these settings and the "
            f"{spec.device.profile} kernels, only {possible}."
        )
    return allowed


def _algorithm_for(kind: str, algorithm: str) -> str:
    """Return the algorithm that the pass `kind` uses when its layer's setting is `algorithm`."""
    variant = _VARIANTS.get(algorithm)
    return algorithm if variant is None or variant.kind == kind else variant.fallback


def _stored_choice(spec: PassSpec, allowed: list[Choice], fields: Any) -> Choice | None:
    """Return the allowed choice that the stored `fields` describe, if there is one.

    The fields come from an untrusted file and end up in a kernel's source, so they are accepted only if they
    match a candidate. The number of splits need not match, since candidates derive it from the number of
    cores. The stored number is kept, so that sums keep their order on another machine.
    """
    if not isinstance(fields, Mapping) or type(splits := fields.get("splits")) is not int:
        return None
    fields = {"arithmetic": "float", **fields}  # A choice in floating point need not name it.
    choice = next((c for c in allowed if dataclasses.asdict(c) == {**fields, "splits": c.splits}), None)
    if choice is None:
        # In a gradient other than Winograd's, and in any product on a GPU, the splits alone fix the order
        # of the sums. So any candidate of the same algorithm gives the stored choice's results.
        floats = (c for c in allowed if not (c.is_winograd or c.is_in_pairs))
        same_algorithm = (c for c in floats if c.algorithm == fields.get("algorithm"))
        choice = next((c for c in same_algorithm if spec.kind == "gradient" or c.is_gpu_product), None)
    if choice is None:
        return None
    return choice.changed(splits=splits) if 1 <= splits <= _most_splits(spec, choice) else choice


def _most_splits(spec: PassSpec, choice: Choice) -> int:
    """Return the largest number of partial sums that the kernels of `choice` can take."""
    if spec.kind != "gradient":
        return MOST_GPU_SPLITS if choice.is_gpu_product else 1
    if choice.is_winograd:
        return winograd.tile_count(spec.geometry, choice.points)
    return spec.geometry.pixels


class Outcome(NamedTuple):
    """The result of tuning one pass. There is no winner if every candidate gave wrong numbers."""

    winner: Choice | None
    seconds: float
    #: The time of the choice that would be made without tuning, or None if that one gave wrong numbers.
    default_seconds: float | None
    rejected: list[Choice]


def shortlist(spec: PassSpec, algorithm: str, count: int) -> list[Choice]:
    """Return up to `count` choices that are worth timing, the default first.

    The cheapest candidates often differ only in details. So they are grouped into families of similar ones,
    and the list takes the best of each family, then the second best of each, and so on.
    """
    families = defaultdict(list)
    for choice in ranked_choices(spec, algorithm):
        gpu_settings = (choice.chunk, choice.splits > 1) if choice.is_gpu_product else ()
        families[choice.algorithm, choice.points, choice.form, gpu_settings].append(choice)
    interleaved = itertools.chain(*itertools.zip_longest(*families.values()))
    return [choice for choice in interleaved if choice is not None][:count]


def tune(spec: PassSpec, choices: list[Choice], advantage: float = _DEFAULT_ADVANTAGE) -> Outcome:
    """Check `choices` against NumPy, time the correct ones in alternating rounds, and remember the best."""
    operands = _random_operands(spec)
    expected = spec.geometry.numpy_pass(spec.kind, *(operand.astype(float) for operand in operands))
    expected = spec.activation.value(expected)
    first, second = (Array(operand.astype(spec.dtype)) for operand in operands)
    result = Array(np.empty(expected.shape, spec.dtype))
    arguments = (first, second, result) if spec.kind == "gradient" else (first, second, None, result)

    def seconds(launch: Launcher, repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            first.unmap()  # This marks the operands as changed, as they are in every training step.
            second.unmap()
            launch(*arguments)
        spec.device.sync()
        return (time.perf_counter() - started) / repeats

    # Each correct choice has its launcher, and the number of launches that fill a round.
    correct = {}
    for choice in choices:
        launch = build(spec, choice)
        result.assign(np.nan)
        seconds(launch, 1)  # The first launch may compile, so its time is not used.
        tolerance = _TOLERANCE_IN_PAIRS if choice.is_in_pairs else _TOLERANCE[spec.dtype.name]
        if np.abs(result.mem - expected).max() <= tolerance * np.abs(expected).max():
            correct[choice] = launch, max(1, round(_ROUND_SECONDS / seconds(launch, 1)))
    rejected = [choice for choice in choices if choice not in correct]
    if not correct:
        return Outcome(winner=None, seconds=0, default_seconds=None, rejected=rejected)
    times = _median_seconds(correct, seconds)
    winner = min(times, key=lambda c: times[c] * (advantage if c == choices[0] else 1))
    remember(spec, winner)
    return Outcome(winner, times[winner], times.get(choices[0]), rejected)


def _median_seconds(
    launchers: Mapping[Choice, tuple[Launcher, int]], seconds: Callable[[Launcher, int], float]
) -> dict[Choice, float]:
    """Time the launchers in turns, each with its number of repeats."""
    rounds = [list(itertools.starmap(seconds, launchers.values())) for _ in range(_TUNING_ROUNDS)]
    return dict(zip(launchers, np.median(rounds, axis=0).tolist(), strict=True))


def remember(spec: PassSpec, choice: Choice) -> None:
    """Make `choice` the default for this pass on this device, in later processes too."""
    with replacing(_record_path(spec)) as temporary:
        temporary.write_text(json.dumps(dataclasses.asdict(choice)), encoding="utf-8")


def _random_operands(spec: PassSpec) -> list[np.ndarray]:
    """Return the two operands of a pass. Weights are scaled so that the results are of order 1."""
    g, rng = spec.geometry, np.random.default_rng(0)
    first = rng.standard_normal(g.output_shape if spec.kind == "transposed" else g.input_shape)
    if spec.kind == "gradient":
        second = rng.standard_normal(g.output_shape)
    else:
        second = rng.standard_normal(g.weights_shape) * g.depth**-0.5
    return [rounded(operand.astype(spec.dtype), spec.precision) for operand in (first, second)]


def _read_tuning_record(spec: PassSpec) -> Any:
    """Return the contents of the pass's tuning record, or None if there is none that can be read."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(_record_path(spec).read_text(encoding="utf-8"))
    return None


def _record_path(spec: PassSpec) -> Path:
    device = spec.device
    hardware = device.name, device.runtime, device.profile, device.cores, device.vector_width(spec.dtype)
    precision = spec.dtype.name if spec.precision == "ieee" else spec.precision
    key = repr((hardware, spec.kind, tuple(spec.geometry), precision))
    return cache_folder() / "tuning" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
