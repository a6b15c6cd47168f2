"""Picks how each pass is computed, and builds it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.support.files import cache_folder, replacing
from veles_lite.znicz.compute.product import depthwise, direct, winograd
from veles_lite.znicz.compute.product.candidates import candidates
from veles_lite.znicz.compute.product.gpu_tiles import MOST_SPLITS
from veles_lite.znicz.compute.product.stages import Choice, Task

_MODULES = {
    "direct": direct,
    "thin": direct,
    "winograd": winograd,
    "overlap": winograd,
    "depthwise": depthwise,
}
#: Algorithms for one pass alone: that pass, and what the others then use.
_VARIANTS = {"thin": ("gradient", "direct"), "overlap": ("transposed", "winograd")}


def build(task: Task, choice: Choice) -> Callable[..., None]:
    """A function of (source, weights, bias or None, result); for a gradient, of (images, errors, result)."""
    return getattr(_MODULES[choice.algorithm], task.kind)(task, choice)


def can_add(choice: Choice) -> bool:
    """Whether its function takes one more Array, which lies as the result does and joins the sum."""
    return choice.algorithm in ("direct", "winograd")


def choose(task: Task, algorithm: str = "auto", recorded: Mapping[str, Any] | None = None) -> Choice:
    """The choice that a snapshot `recorded`, else the tuned one, else the most promising of `algorithm`."""
    allowed = allowed_choices(task, algorithm)
    for fields in (recorded, _tuned(task)):
        if (choice := _among(task, allowed, fields)) is not None:
            return choice
    return allowed[0]


def allowed_choices(task: Task, algorithm: str) -> list[Choice]:
    every = candidates(task)
    if (variant := _VARIANTS.get(algorithm)) and task.kind != variant[0]:
        algorithm = variant[1]
    allowed = [choice for choice in every if algorithm in ("auto", choice.algorithm)]
    if not allowed:
        possible = ", ".join(sorted({repr(choice.algorithm) for choice in every}))
        raise ConfigError(
            f"{task.unit} cannot use the algorithm {algorithm!r} with these settings and the "
            f"{task.device.profile} kernels, only {possible}."
        )
    return allowed


def remember(task: Task, choice: Choice) -> None:
    """Make `choice` the default for this pass on this device, in later processes too."""
    with replacing(_record_of(task)) as temporary:
        temporary.write_text(json.dumps(dataclasses.asdict(choice)), encoding="utf-8")


def _among(task: Task, allowed: list[Choice], fields: Any) -> Choice | None:
    """Stored fields reach kernels as text and as sizes, so they count only if they name a candidate.

    Splits follow the number of cores, and are kept so that sums keep their order on another machine.
    """
    if not isinstance(fields, Mapping) or type(splits := fields.get("splits")) is not int:
        return None
    same = (choice for choice in allowed if dataclasses.asdict(choice) == {**fields, "splits": choice.splits})
    # The splits alone fix the order of the sums of a direct gradient, and of any product on a GPU.
    alike = (c for c in allowed if c.algorithm == fields.get("algorithm") and not c.points)
    choice = next(itertools.chain(same, (c for c in alike if task.kind == "gradient" or c.side)), None)
    if choice is None:
        return None
    if task.kind != "gradient":
        most = MOST_SPLITS if choice.side else 1
    else:
        most = winograd.tile_count(task.geometry, choice.points) if choice.points else task.geometry.pixels
    return choice.changed(splits=splits) if 1 <= splits <= most else choice


def _tuned(task: Task) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(_record_of(task).read_text(encoding="utf-8"))
    return None


def _record_of(task: Task) -> Path:
    device = task.device
    hardware = device.name, device.runtime, device.profile, device.cores, device.vector_width(task.dtype)
    key = repr((hardware, task.kind, tuple(task.geometry), task.operand.name))
    return cache_folder() / "tuning" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
