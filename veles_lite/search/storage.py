"""Opens the database that keeps a study, and explains its failures."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy.engine import URL
from sqlalchemy.exc import SQLAlchemyError

from veles_lite.error import ConfigError, UserError

#: A trial counts as killed once its worker has sent no heartbeat for the grace period.
_HEARTBEAT_SECONDS, _GRACE_SECONDS = 10, 60
_OPENING_ATTEMPTS = 4
_REMEDY = "If its disk is full, make room. The same command then goes on with the study."


class _Storage(RDBStorage):
    def record_heartbeat(self, trial_id: int) -> None:
        # An error here would end the heartbeat's thread with a traceback. If the fault persists, the trial's
        # next write to the database reports it.
        with contextlib.suppress(StorageInternalError):
            super().record_heartbeat(trial_id)


def open_storage(storage: str | os.PathLike[str]) -> RDBStorage:
    """Open an SQLite file or a database URL, and make its tables if need be."""
    url = os.fspath(storage)
    if "://" not in url:
        path = Path(url).expanduser().absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        url = URL.create("sqlite", database=str(path)).render_as_string()
    options = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {}
    faults = (SQLAlchemyError, StorageInternalError, ImportError, RuntimeError, AssertionError, ValueError)
    for attempt in range(_OPENING_ATTEMPTS):
        time.sleep(0.1 * attempt)  # Workers that start together race to make the tables.
        try:
            return _Storage(url, options, heartbeat_interval=_HEARTBEAT_SECONDS, grace_period=_GRACE_SECONDS)
        except faults as error:
            fault = error
    remedy = _REMEDY if _database_error(fault) and url.startswith("sqlite") else ""
    raise ConfigError(f"The study's storage cannot be opened: {_cause(fault)}. {remedy}".strip()) from fault


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    """Turn a failure of the database into a `ConfigError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if _database_error(error) is None:
            raise
        raise ConfigError(f"The study's storage cannot be written: {_cause(error)}. {_REMEDY}") from error


def _database_error(error: BaseException | None) -> BaseException | None:
    """Return the database's own error, which Optuna's clean-up may have buried in a chain of others."""
    # SQLAlchemy keeps the driver's error in the attribute ``orig``.
    while error is not None and not hasattr(error, "orig"):
        error = error.__cause__ or error.__context__
    return error if isinstance(error, SQLAlchemyError) else None


def _cause(error: BaseException) -> str:
    cause = getattr(_database_error(error), "orig", None) or error.__cause__ or error
    return str(cause).partition("\n")[0].rstrip(".")
