"""The host's side of ``ocl/recurrence/recurrence.cl``."""

from __future__ import annotations

from typing import Any

from veles_lite.memory import Array
from veles_lite.znicz.compute.product.candidates import register_blocks
from veles_lite.znicz.compute.product.stages import Task, derived
from veles_lite.znicz.compute.recurrence.walks import RETURNS, Walk

#: More samples than this would push the weights out of a core's cache.
_MOST_ON_A_CPU = 48
#: A work-group reads all weights at each step, so it takes several samples once every unit has a group.
_MOST_ON_A_GPU = 4
#: As ``SLOTS``: for the state, and on the way back for the sums of the biases too.
_STATE_SLOTS = 2


class Walker:
    """Launches the kernel of `walk` for the batch of `task`, which is the product with the input."""

    def __init__(self, task: Task, walk: Walk, is_backward: bool) -> None:
        device, batch, units, gates = task.device, task.geometry.batch, walk.units, walk.cell.gates
        depth, columns = (gates * units, units) if is_backward else (units, gates * units)
        width, share = device.lanes(task.dtype, units), _share(task)
        rows, vectors = (share, 1) if device.profile == "gpu" else _block(task, share, -(-columns // width))
        program = task.unit.build_program(
            {"WIDTH": width, "ROWS": rows, "COLUMNS": vectors, "GATES": gates, "BACKWARD": is_backward}
            | task.hot_defines,
            dtype=task.dtype,
            sources=["recurrence"],
            sizes={"BATCH": batch, "STEPS": task.geometry.x.size, "UNITS": units, "SHARE": share},
        )
        panel = vectors * width
        padded, shares = _whole(columns, panel), -(-batch // share)
        pack = program.kernel("pack_recurrent").spread(depth * padded // panel, panel)
        pack.bind_last(depth, columns, *((units, 1) if is_backward else (1, units)))
        self._packed = derived(pack, task.scratch((depth, padded)))
        slots = (_STATE_SLOTS + (gates + 1) * is_backward) * _whole(units, width)
        room = _whole(_whole(share, rows) * (padded + depth) + share * slots, 64)
        self._kernel = program.kernel("walk_backward" if is_backward else "walk_forward")
        self._kernel.in_groups(
            shares, padded // panel if device.profile == "gpu" else share * depth * task.geometry.pixels
        )
        self._kernel.bind_last(
            *(task.shared_scratch("recurrence", shares, room), room, RETURNS.index(walk.returns)),
            *(int(walk.reverses), walk.directions * units, walk.columns.start),
        )

    def __call__(self, weights: Array, samples: int, lengths: tuple[Any, Any], *arrays: Array | None) -> None:
        """`arrays` are the kernel's first arguments."""
        self._kernel(*arrays, samples, *lengths, self._packed(weights))


def _share(task: Task) -> int:
    """How many samples go through the steps together."""
    batch, device = task.geometry.batch, task.device
    if device.profile == "gpu":
        return max(1, min(_MOST_ON_A_GPU, batch // device.group_slots))
    return -(-batch // _whole(-(-batch // _MOST_ON_A_CPU), device.cores))


def _block(task: Task, share: int, vectors: int) -> tuple[int, int]:
    """The register block that wastes least on the edges."""

    def cost(block: tuple[int, int]) -> float:
        rows, columns = block
        return -(-share // rows) * -(-vectors // columns) * (max(8, rows * columns) + (rows + columns) / 4)

    return min(register_blocks(task), key=cost)


def _whole(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
