"""Decides which cores and which device each of a host's processes takes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from veles_lite.error import DeviceNotFoundError
from veles_lite.opencl import discovery, pinning

#: The variables that limit PoCL's threads. PoCL 3 reads the first, and later versions the second.
_POCL_THREADS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")


class Binding(NamedTuple):
    """The host on which the launcher has put a process, and the cores that it may use there."""

    host: str
    cores: tuple[int, ...]


class CoreShare(NamedTuple):
    """The cores that one process takes, and how many threads it runs on them."""

    rank_on_host: int
    cores: tuple[int, ...]
    threads: int
    #: Whether there are more processes than cores.
    is_crowded: bool


def allowed_cores() -> tuple[int, ...]:
    """Return this process's logical cores, sorted by socket and by physical core."""
    if not hasattr(os, "sched_getaffinity"):
        return tuple(range(os.cpu_count() or 1))

    def location(core: int) -> tuple[int, ...]:
        folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
        with contextlib.suppress(OSError, ValueError):
            return *(int((folder / name).read_text()) for name in ("physical_package_id", "core_id")), core
        return 0, 0, core

    return tuple(sorted(os.sched_getaffinity(0), key=location))


def core_share_of(bindings: Sequence[Binding], rank: int) -> CoreShare:
    """Return the cores that the process `rank` takes, given the `bindings` of all processes.

    Processes that were given the same cores split them evenly, since the slowest sets the pace.
    """
    binding, lower_ranks = bindings[rank], bindings[:rank]
    rank_on_host = sum(other.host == binding.host for other in lower_ranks)
    count = len(binding.cores) // bindings.count(binding)
    if count == 0:  # There are more processes than cores, so they take turns on all of them.
        return CoreShare(rank_on_host, binding.cores, threads=1, is_crowded=True)
    start = lower_ranks.count(binding) * count
    return CoreShare(rank_on_host, binding.cores[start : start + count], threads=count, is_crowded=False)


def advice_on_binding(bindings: Sequence[Binding], cores_of_host: int) -> str | None:
    """Return advice if the launcher has left most of the host's cores unused, or else None.

    Slurm and Open MPI give a process one core, or its two threads, unless they are asked for more.
    """
    neighbours = [binding for binding in bindings if binding.host == bindings[0].host]
    used = len({core for binding in neighbours for core in binding.cores})
    if used > 2 * len(neighbours) or 2 * used >= cores_of_host:
        return None
    return (
        f"The launcher has bound {len(neighbours)} of the processes to {used} of their host's "
        f"{cores_of_host} cores. Ask for more with srun --cpus-per-task N, or with Open MPI's --bind-to none."
    )


def restrict_process_to(share: CoreShare) -> None:
    """Confine the process to its cores, and limit its threads. Call this before PoCL is loaded."""
    from threadpoolctl import ThreadpoolController

    if hasattr(os, "sched_setaffinity"):
        for thread in pinning.thread_ids() or {0}:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, share.cores)
    chosen = next((os.environ[name] for name in _POCL_THREADS if name in os.environ), str(share.threads))
    for name in _POCL_THREADS:
        os.environ.setdefault(name, chosen)
    for library in ThreadpoolController().lib_controllers:
        library.set_num_threads(min(library.num_threads, share.threads))


def device_spec(spec: str | None, rank_on_host: int) -> str | None:
    """Return this process's device among those that `spec` lists, or else among the host's GPUs, if any."""
    specs = _working_gpus() if spec is None else [part.strip() for part in spec.split(",")]
    return specs[rank_on_host % len(specs)] if specs else None


def _working_gpus() -> list[str]:
    """Return the working GPUs of the same model as the best one. Other models could round differently."""
    earlier_threads = pinning.thread_ids()
    try:
        found = discovery.candidates()
    except DeviceNotFoundError:
        return []
    working = [each for each in found if each.kind != "CPU" and not (each.is_emulated or each.fault())]
    if not working:  # Listing the devices has started the CPU runtime's workers.
        pinning.pin(pinning.thread_ids() - earlier_threads)
    return [gpu.spec for gpu in working if (gpu.name, gpu.runtime) == (working[0].name, working[0].runtime)]
