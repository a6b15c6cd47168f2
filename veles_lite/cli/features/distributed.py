"""Under ``mpiexec`` or ``srun``: all processes train one model, and the first alone speaks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from veles_lite.cli.features import Feature
from veles_lite.distributed import Team
from veles_lite.distributed.launcher import launch, silence
from veles_lite.error import ConfigError

if TYPE_CHECKING:
    from veles_lite.cli.job import Job


class Distributed(Feature):
    ORDER = 0

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._team, self._is_entered = Team(), False
        self._awaits_download = self.arguments.download

    def join(self, team: Team) -> None:
        """Be one of several runs in a `team` that is entered already."""
        self._team, self._is_entered = team, True

    def take_over(self) -> bool:
        if getattr(self.arguments, "optimize", None) and launch().size > 1:
            with self._team:
                raise ConfigError(
                    "--optimize does not train data-parallel. To make each process a worker of the search, "
                    "give all the same --storage and set VELES_LITE_MPI=0."
                )
        return False

    @contextlib.contextmanager
    def around_job(self) -> Iterator[None]:
        with contextlib.nullcontext(self._team) if self._is_entered else self._team as team:
            if team.size > 1:
                self.job.peers = team.peers
            with silence() if team.rank and self.arguments.verbosity != "debug" else contextlib.nullcontext():
                yield

    def before_build(self, workflow_class: type, keywords: dict[str, object]) -> None:
        if self._team._share is not None and self._team._share.rank_on_host:
            self._meet_after_download()

    def choose_device(self) -> None:
        if self._team.size > 1:
            self._meet_after_download()
        options = self.job.device_options
        options["spec"] = self._team._own_spec(options["backend"], options["spec"])

    @contextlib.contextmanager
    def around_initialize(self) -> Iterator[None]:
        team, device = self._team, self.job.device
        if team.size > 1 and device is not None and self.job.device_options["spec"] != self.arguments.device:
            device.reason = "the processes of a host take its devices in turn"
        team._prepare(self.job.workflow)
        yield
        team._connect(self.job.workflow)
        if team._share is not None:
            threads = team._share.threads
            cores = (
                "with fewer cores than processes"
                if team._share.is_crowded
                else f"{threads} of the cores each"
            )
            self.job.say(f"MPI: {team.size} processes share each minibatch, {cores}.")

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        yield
        if self._team.size > 1:
            self._team._require_identical()

    def _meet_after_download(self) -> None:
        """The first process of a host downloads as it builds the workflow. The others build later."""
        if self._awaits_download:
            self._awaits_download = False
            self._team.peers.gather(None)
