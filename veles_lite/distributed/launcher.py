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
_SECONDS_FOR_THE_FIRST_TO_SPEAK = 1.0


class Launch(NamedTuple):
    """The number of processes that were started together, and this one's place among them."""

    size: int = 1
    rank: int = 0
    rank_on_host: int = 0


def launch() -> Launch:
    """Return this process's place among those that were started with it."""
    if os.environ.get("VELES_LITE_MPI") != "0":
        for size_name, rank_name, local_names in _VARIABLES:
            size, rank = _number(size_name), _number(rank_name)
            if size and rank is not None:
                known = (number for number in map(_number, local_names) if number is not None)
                return Launch(size, rank, next(known, rank))
    return Launch()


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Discard all that is printed within the block."""
    with (
        Path(os.devnull).open("w", encoding="utf-8") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        yield


@contextlib.contextmanager
def one_voice() -> Iterator[None]:
    """Let only the first process of each host report a mistake within the block. The others just exit.

    It is for the time before the processes have met, when they cannot agree on who reports.
    """
    if launch().rank_on_host == 0:
        yield
        return
    try:
        with silence():
            yield
    except (UserError, SystemExit) as error:
        time.sleep(_SECONDS_FOR_THE_FIRST_TO_SPEAK)  # Some launchers stop all as soon as one has failed.
        raise SystemExit(getattr(error, "code", 2)) from None


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
