"""The files of a model, on the hub or in a folder."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from veles_lite.error import BadFormatError, LoaderError
from veles_lite.pretrained.checkpoints import Checkpoint
from veles_lite.pretrained.finding import (
    CONFIG,
    MODEL_FILE,
    PICKLE_SUFFIXES,
    announce,
    download,
    hub_failure,
    hub_library,
    hub_name,
)

#: The file that lists the shards of a model whose weights are split over several files.
_INDEX = f"{MODEL_FILE}.index.json"
_DEFAULT_ONNX_FILES = ("model.onnx", "onnx/model.onnx")
_LARGEST_CONFIG = 2**26


class Repository:
    """A model's files, on the hub or in a folder. A file is downloaded only when it is asked for."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.label, self._folder, self._remote = os.fspath(source), Path(source).expanduser(), None
        #: Why the hub gave no listing, if `files` are only those in the client's cache.
        self._failure: LoaderError | None = None
        if not self._folder.is_dir() and (name := hub_name(source)):
            hub, remote = hub_library(name["repo_id"]), name.groupdict()
            announce(**remote)
            try:
                self.files, self._remote = sorted(hub.list_repo_files(**remote)), remote
                return
            except Exception as error:  # The hub's errors share no base with those of its HTTP client.
                self._failure = hub_failure("the files", name["repo_id"], listing_error := error)
            try:  # Fall back on the model's folder in the client's cache.
                self._folder = download(**remote, file=CONFIG).parent
            except LoaderError as error:  # Either error may hold the real reason, so both are shown.
                raise hub_failure("the files", name["repo_id"], listing_error, error.__cause__) from error
        found = (path for pattern in ("*", "onnx/*") for path in self._folder.glob(pattern))
        self.files = sorted(path.relative_to(self._folder).as_posix() for path in found if path.is_file())

    def require_listing(self) -> None:
        """Raise the hub's error if `files` lists only the cache, where a file may be missing."""
        if self._failure is not None:
            raise self._failure

    def fetch(self, name: str) -> Path:
        return download(**self._remote, file=name) if self._remote else self._folder / name

    def settings(self, name: str) -> dict[str, Any]:
        """Return the contents of the JSON file `name`, or an empty dict if there is no such file."""
        if name not in self.files:
            return {}
        try:
            if (path := self.fetch(name)).stat().st_size > _LARGEST_CONFIG:
                raise ValueError(f"it has more than {_LARGEST_CONFIG:,} bytes")
            if not isinstance(settings := json.loads(path.read_bytes()), dict):
                raise ValueError("it holds no JSON object")
        except (OSError, ValueError, RecursionError) as error:
            raise BadFormatError(f"{name} of {self.label} cannot be read: {error}.") from None
        return settings

    def image_processor(self) -> dict[str, Any]:
        """Return the settings of the image processor, from the file that transformers prefers."""
        nested = self.settings("processor_config.json").get("image_processor")
        return nested if isinstance(nested, dict) else self.settings("preprocessor_config.json")

    def onnx_file(self) -> Path | None:
        """Fetch the model's ONNX file with its external data. Return None if there is no clear one."""
        onnx_files = [name for name in self.files if name.lower().endswith(".onnx")]
        names = [name for name in _DEFAULT_ONNX_FILES if name in onnx_files][:1] or onnx_files
        if len(names) > 1 and not {MODEL_FILE, _INDEX} & set(self.files):
            raise BadFormatError(
                f"{self.label} has several ONNX files, {names!s:.300}. Give the path of one."
            )
        if len(names) != 1:
            return None
        for name in self.files:  # External data is called model.onnx_data, model.data or the like.
            if name.startswith((names[0], f"{names[0].rpartition('.')[0]}.data")):
                self.fetch(name)
        return self.fetch(names[0])

    def weight_files(self) -> list[str]:
        """Return the names of the safetensors files with the weights, or raise if one is missing."""
        if MODEL_FILE in self.files:
            return [MODEL_FILE]
        weight_map = self.settings(_INDEX).get("weight_map")
        names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else [MODEL_FILE]
        if missing := [name for name in names if name not in self.files]:
            self.require_listing()
            pickles = [name for name in self.files if name.endswith(PICKLE_SUFFIXES)]
            why = (
                f" Its {pickles[0]!r} is a pickle, which can run code, and is never opened."
                if pickles
                else ""
            )
            raise BadFormatError(f"{self.label} has no {missing[0]!r} and no .onnx file.{why}")
        return names

    def checkpoints(self) -> list[Checkpoint]:
        return [Checkpoint(self.fetch(name), f"{name} of {self.label}") for name in self.weight_files()]
