"""Points a workflow at its data: the path that the run was given, or a public data set."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from veles_lite.config import root
from veles_lite.datasets import Dataset
from veles_lite.error import ConfigError
from veles_lite.runs import spell_option

if TYPE_CHECKING:
    from veles_lite.runs.job import Job


class DataSource:
    """Sets the ``data_path`` of a job's workflow: the keyword of ``load``, or else a unit's attribute."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_keyword = False
        self._awaits_download = job.run.download

    def before_build(self, keywords: dict[str, Any]) -> None:
        """Replace the ``data_path`` among the `keywords` of ``load``, if there is one."""
        share = self._job.team.share
        if share is not None and share.rank_on_host:  # Under MPI, only the first process of a host downloads.
            self.wait_for_download()
        self._is_keyword = "data_path" in keywords
        if self._is_keyword:
            keywords["data_path"] = self._resolve(keywords["data_path"])

    def after_build(self) -> None:
        """Replace the ``data_path`` of the first unit that has its own, unless ``load`` was given one."""
        if self._is_keyword:
            return
        job = self._job
        units: list[Any] = [unit for unit in job.workflow.walk() if hasattr(unit, "data_path")]
        if reader := next((unit for unit in units if "data_path" not in unit.data_links), None):
            reader.data_path = self._resolve(reader.data_path)
        elif job.run.data is not None or job.run.download:
            name = spell_option("download" if job.run.download else "data")
            raise ConfigError(f"{name} does not apply: no unit of {job.path} has a data_path.")

    def wait_for_download(self) -> None:
        """Wait until all processes have called this, if the run downloads. Later calls return at once.

        Each host's first process calls it after its download, and the others before they look for the data.
        """
        if self._awaits_download:
            self._awaits_download = False
            self._job.team.peers.gather(None)

    def _resolve(self, source: Any) -> Any:
        """Return the data path to use in place of the workflow's `source`, which may be a `Dataset`."""
        job = self._job
        if job.run.data is not None:
            return root.common.data_path
        if not isinstance(source, Dataset):
            if job.run.download:
                raise ConfigError(
                    f"{spell_option('download')} does not apply: {job.path} names no public data set."
                )
            return source
        if job.run.download and not source.folder.is_dir():
            job.say(f"Downloading {source.title} ({source.credit})")
            source.download(lambda done: job.notify("on_download", source, done))
        path = source.locate()
        if path == source.folder:
            job.say(f"Using the full {source.title} set, downloaded to {path}.")
        elif path.is_dir():
            job.say(f"Using the full {source.title} set, which the system has in {path}.")
        else:
            job.say(
                f"Using the bundled sample of {source.title}. "
                f"For the full set add {spell_option('download', True)}, "
                f"or {spell_option('data', 'PATH')} if you have it."
            )
        return path
