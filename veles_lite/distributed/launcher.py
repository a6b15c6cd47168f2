"""Finds out from the environment alone whether an MPI launcher has started this process."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from veles_lite.error import UserError

# Each launcher's variables for the number of processes, the rank, and the rank on the host. Slurm's come
# last, because another launcher that runs inside a Slurm job sees them too. Only srun sets the size of a
# step, so a batch script on its own is a plain run.
_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_LOCAL_RANK",)),
    ("PMI_SIZE", "PMI_RANK", ("MPI_LOCALRANKID", "SLURM_LOCALID")),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", ("SLURM_LOCALID",)),
)
_SECONDS_FOR_THE_REPORT = 1.0


class Launch(NamedTuple):
    """The number of processes that were started together, and this one's rank among all and on its host."""

    size: int = 1
    rank: int = 0
    rank_on_host: int = 0


def launch() -> Launch:
    """Return what the launcher's variables say of this process. Without a launcher it is rank 0 of 1."""
    if os.environ.get("VELES_LITE_MPI") != "0":
        for size_name, rank_name, local_names in _VARIABLES:
            size, rank = _integer_variable(size_name), _integer_variable(rank_name)
            if size and rank is not None:
                known = (number for number in map(_integer_variable, local_names) if number is not None)
                return Launch(size, rank, next(known, rank))
    return Launch()


@contextlib.contextmanager
def discard_output() -> Iterator[None]:
    """Discard all that is printed within the block."""
    with (
        Path(os.devnull).open("w", encoding="utf-8") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        yield


@contextlib.contextmanager
def report_errors_once_per_host() -> Iterator[None]:
    """Let only the first process of each host report a mistake within the block. The others just exit.

    Use it before MPI has started, when the processes cannot yet agree on which of them reports.
    """
    if launch().rank_on_host == 0:
        yield
        return
    try:
        with discard_output():
            yield
    except (UserError, SystemExit) as error:
        # Some launchers stop all processes as soon as one has failed, which could cut off the report.
        time.sleep(_SECONDS_FOR_THE_REPORT)
        raise SystemExit(getattr(error, "code", 2)) from None


def _integer_variable(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
