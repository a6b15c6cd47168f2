"""The lock that keeps a run's folder to one writer."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from veles_lite.snapshots.container import SnapshotError

LOCK = ".lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, which is made if need be. The system lifts the lock if we die."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    held: contextlib.AbstractContextManager[object]
    try:
        held = filelock.FileLock(folder / LOCK, thread_local=False).acquire(blocking=False)
    except filelock.Timeout:
        raise SnapshotError(f"Another run is writing its snapshots to {folder} now.") from None
    except OSError as error:  # Some network file systems have no locks.
        logging.getLogger("veles_lite").warning(
            "%s cannot be locked (%s), so start no other run in it.", folder, error.strerror
        )
        held = contextlib.nullcontext()
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows deletes no open file; there filelock does it.
                (folder / LOCK).unlink()
