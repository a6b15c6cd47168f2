"""``--data`` and ``--download``: where the workflow's ``data_path`` points."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from veles_lite.cli.features import Feature
from veles_lite.cli.terminal import ProgressBar
from veles_lite.config import root
from veles_lite.datasets import Dataset
from veles_lite.error import ConfigError


def opening_lines(loader: Any) -> list[str]:
    """What an initialized loader has read, and what it decided."""
    from veles_lite.tasks import Takes

    test, validation, train = loader.class_lengths
    has_classes = loader.class_names and loader.task.TAKES is not Takes.YES_OR_NO
    classes = f" in {len(loader.class_names):,} classes" if has_classes else ""
    return [
        f"Data: {loader.description}, with {train:,} training, {validation:,} validation "
        f"and {test:,} test samples{classes}.",
        *(f"  {fact}" for fact in loader.findings_.facts),
    ]


class Data(Feature):
    ORDER = 20
    _placed = False

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--data", type=Path, metavar="PATH", help="use this data in place of the workflow's"
        )
        parser.add_argument(
            "--download",
            action="store_true",
            help="fetch the workflow's full data set, and keep it for later",
        )

    def configured(self) -> None:
        if self.arguments.data is not None and self.arguments.download:
            raise ConfigError("--data and --download both say where the data is: give one of them.")
        if self.arguments.data is not None:  # For workflow files that shape their net after the data.
            root.common.data_path = str(Path(self.arguments.data).expanduser())

    def before_build(self, workflow_class: type, keywords: dict[str, Any]) -> None:
        self._placed = "data_path" in keywords
        if self._placed:
            keywords["data_path"] = self._resolve(keywords["data_path"])

    def built(self) -> None:
        if self._placed:
            return
        units = (unit for unit in self.job.workflow.walk() if hasattr(unit, "data_path"))
        if reader := next((unit for unit in units if "data_path" not in unit.data_links), None):
            reader.data_path = self._resolve(reader.data_path)
        elif self.arguments.data is not None or self.arguments.download:
            option = "--download" if self.arguments.download else "--data"
            raise ConfigError(f"{option} does not apply: no unit of {self.job.path} has a data_path.")

    def _resolve(self, source: Any) -> Any:
        if self.arguments.data is not None:
            return root.common.data_path
        if not isinstance(source, Dataset):
            if self.arguments.download:
                raise ConfigError(f"--download does not apply: {self.job.path} names no public data set.")
            return source
        if self.arguments.download and not source.folder.is_dir():
            self._download(source)
        path = source.locate()
        if path == source.folder:
            self.job.say(f"Using the full {source.title} set, downloaded to {path}.")
        elif path.is_dir():
            self.job.say(f"Using the full {source.title} set, which the system has in {path}.")
        else:
            self.job.say(
                f"Using the bundled sample of {source.title}. "
                "For the full set add --download, or --data PATH if you have it."
            )
        return path

    def _download(self, dataset: Dataset) -> None:
        self.job.say(f"Downloading {dataset.title} ({dataset.credit})")
        with contextlib.closing(ProgressBar("MB")) as bar:
            bar.start(dataset.title, dataset.size / 1e6)
            dataset.download(lambda done: bar.update(done / 1e6) if self.job.shows_progress else None)
