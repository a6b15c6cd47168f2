"""Data-parallel training on MPI. Importing this package does not load MPI."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from veles_lite.distributed.team import Team

__all__ = ["Team"]


def __getattr__(name: str) -> Any:
    # Team is imported lazily. Every command imports `launcher`, and should not wait for NumPy to load.
    if name != "Team":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from veles_lite.distributed.team import Team

    return Team
