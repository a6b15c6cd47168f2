"""The `Team` connects the processes of one launch, divides each host's cores, and ends them together."""

from __future__ import annotations

import logging
import os
import signal
from typing import TYPE_CHECKING, Any, Self

from veles_lite.backends import Device, SharedContext, select_device
from veles_lite.config import root
from veles_lite.distributable import Peers
from veles_lite.distributed import placement
from veles_lite.distributed.heartbeat import ContactLost
from veles_lite.distributed.launcher import launch, report_errors_once_per_host
from veles_lite.distributed.mpi import MPIPeers, PeerFailed
from veles_lite.engine.fallback import forbid_fallback
from veles_lite.error import ConfigError, UserError
from veles_lite.support.files import is_user_fixable

if TYPE_CHECKING:
    from veles_lite.workflow import Workflow

#: The exit codes after a user's mistake, and after Ctrl-C.
_USER_ERROR, _INTERRUPTED = 2, 128 + signal.SIGINT
_SIGNALLED = (_INTERRUPTED, 128 + signal.SIGTERM)
#: How long the processes wait for each other's exit before the launcher is told to stop them.
_SECONDS_AFTER_FAILURE = 5.0
_SECONDS_AFTER_SIGNAL = 60.0  # The first process may be writing a snapshot and a report.


class Team:
    """A ``with`` block in which the processes that a launcher has started train together.

    Without a launcher it is a team of one, and loads no MPI. Enter it before anything uses OpenCL. If the
    block raises an error in any process, one process passes that error on, and the others raise `SystemExit`.
    """

    def __init__(self) -> None:
        #: The processes of the team, over which one can ``sum`` and ``gather``.
        self.peers = Peers()
        #: The cores of its host that this process has taken, or None in a team of one.
        self.share: placement.CoreShare | None = None
        self._workflows: list[Workflow] = []

    @property
    def rank(self) -> int:
        """This process's number, from 0. Only process 0 should print and write."""
        return self.peers.rank

    @property
    def size(self) -> int:
        """The number of processes."""
        return self.peers.size

    def __enter__(self) -> Self:
        if (launched := launch()).size == 1:
            return self
        with report_errors_once_per_host():
            self.peers = peers = MPIPeers(launched)
        try:
            self._take_cores(peers)
        except BaseException as error:
            self._leave(peers, error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(peers := self.peers, MPIPeers):
            return
        try:
            if error is None:
                self.require_identical()
        except BaseException as check_error:
            self._leave(peers, check_error)
            raise
        self._leave(peers, error)

    def select_device(self, backend: str | None = None, spec: str | None = None, **options: Any) -> Device:
        """Return a device as `backends.select_device` does, but a host's processes take its GPUs in turn.

        `spec` may list the devices to take, as in ``"0:0,0:2"``.
        """
        return select_device(backend, self.own_spec(backend, spec), **options)

    def initialize(self, workflow: Workflow, device: Device | None = None, **kwargs: Any) -> None:
        """Initialize `workflow` as this process's part of the training, in place of its own `initialize`."""
        self.prepare(workflow)
        workflow.initialize(device=device or self.select_device(), **kwargs)
        self.connect(workflow)

    def own_spec(self, backend: str | None, spec: str | None) -> str | None:
        """Return the spec of this process's device, among those that `spec` lists or else the host's GPUs."""
        if (backend or root.common.engine.backend) == "numpy" or (self.share is None and spec is None):
            return spec
        return placement.device_spec(spec, self.share.rank_on_host if self.share else 0)

    def prepare(self, workflow: Workflow) -> None:
        """Link the units of `workflow` to their share of the minibatch. Call it before ``initialize``."""
        if self.size > 1:
            from veles_lite.distributed.wiring import prepare

            workflow.peers = self.peers
            prepare(workflow)

    def connect(self, workflow: Workflow) -> None:
        """Add the units that sum gradients and compare parameters. Call it after ``initialize``."""
        if self.size > 1:
            from veles_lite.distributed.wiring import connect

            connect(workflow)
            self._workflows.append(workflow)

    def require_identical(self) -> None:
        """Raise `ReplicaError` unless the connected workflows have the same parameters everywhere."""
        from veles_lite.distributed.replicas import require_identical

        while self._workflows:
            require_identical(self._workflows.pop())

    def _take_cores(self, peers: MPIPeers) -> None:
        global _share_of_process
        if _share_of_process is None:
            if SharedContext.by_spec:
                raise ConfigError(
                    "OpenCL has started already, so the processes can no longer share out the cores. "
                    "Enter the Team before making a device, and take the device from team.select_device()."
                )
            bindings = peers.gather(placement.Binding(peers.host, placement.allowed_cores()))
            _share_of_process = placement.core_share_of(bindings, peers.rank)
            placement.restrict_process_to(_share_of_process)
            forbid_fallback()
            if peers.rank == 0 and (advice := placement.advice_on_binding(bindings, os.cpu_count() or 1)):
                logging.getLogger("veles_lite").warning(advice)
        self.share, peers.is_crowded = _share_of_process, _share_of_process.is_crowded

    def _leave(self, peers: MPIPeers, error: BaseException | None) -> None:
        """Exchange exit notices. Of the processes that have failed, the lowest rank reports its error.

        If that is another process, raise `SystemExit`, so that this one ends quietly.
        """
        try:
            notices = peers.leave(_exit_code(error), _exit_timeout)
        except ContactLost:
            peers.end_all_at_exit(_USER_ERROR)
            raise
        failed = {rank: notice.code for rank, notice in notices.items() if notice.code}
        if not failed:
            return
        reporter, code = next(iter(failed.items()))
        if reporter != peers.rank:
            raise SystemExit(code) from None
        if error is not None and len(failed) < peers.size and code not in _SIGNALLED:
            error.add_note(f"This happened in the process of rank {reporter}, on {peers.host}.")
        # MPI could not shut down in good order with a process missing, or a collective unfinished.
        has_open_collectives = any(notice.has_open_collectives for notice in notices.values())
        if len(notices) < peers.size or has_open_collectives:
            peers.end_all_at_exit(code)


#: A process takes its cores once, however many teams it enters.
_share_of_process: placement.CoreShare | None = None


def _exit_code(error: BaseException | None) -> int | None:
    """Return the exit code for `error`, or None if it only follows the failure of another process."""
    if error is None:
        return 0
    if isinstance(error, PeerFailed):
        return None
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED
    return _USER_ERROR if is_user_fixable(error) or isinstance(error, UserError) else 1


def _exit_timeout(code: int) -> float:
    """Return how many seconds to wait for the other processes after a failure with this exit code."""
    return _SECONDS_AFTER_SIGNAL if code in _SIGNALLED else _SECONDS_AFTER_FAILURE
