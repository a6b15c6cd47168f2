"""The data formats, each in its own module, and `open_dataset`, which picks the right one."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader.formats.base import Format, formats
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.formats.files import naming_faults
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.formats.source import Source, SourceOptions
from veles_lite.loader.formats.tables.table import is_frame
from veles_lite.loader.stored_run import stored_run
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import listed

# Importing a module registers the formats and the options that it defines.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def open_dataset(data: Any, settings: Settings, targets: str | None = None) -> Dataset:
    """Open the data set at a path, in a data frame or in a dict of arrays. Images are not decoded yet."""
    if is_frame(data) or isinstance(data, Mapping):
        return _open(Source({"x_train": data} if is_frame(data) else data, settings, targets, stored_run()))
    if not data:
        raise ConfigError("There is no data to load: give --data PATH, or data_path in loader_config.")
    with naming_faults(path := Path(data).expanduser()):
        return _open(Source(path, settings, targets, stored_run()))


def _open(source: Source) -> Dataset:
    """Open `source` with the format that recognises it, and check that all files and settings were used."""
    try:
        with source.findings.explaining():
            format_ = _format_of(source)
            dataset = format_.open(source)
            source.refuse_untaken_files(format_.TITLE)
    except LoaderError as error:
        source.explain(error)
        raise
    dataset.description = dataset.description or str(source)
    dataset.findings = source.findings
    if source.stored is not None:
        dataset.targets = dataset.targets or source.stored.targets
    for name, value in source.settings.changed.items():
        if name not in source.used:
            dataset.findings.doubt(f"{name}={value!r} has no effect on {dataset.description}.")
    return dataset


def _format_of(source: Source) -> type[Format]:
    """Return the first format that recognises `source`, descending into folders that hold just one folder."""
    known, asked = {each.NAME: each for each in formats()}, source.options(SourceOptions).format
    if asked is not None and asked not in known:
        raise ConfigError(f"There is no format {asked!r}. {nearest_hint(asked, known)}")
    while True:
        for each in known.values() if asked is None else [known[asked]]:
            if each.recognises(source):
                return each
        if (inner := source.only_subfolder) is None:
            if asked is not None and not source.is_folder:
                return known[asked]
            raise _unknown(source, [known[asked]] if asked else list(known.values()))
        source.path = inner


def _unknown(source: Source, known: list[type[Format]]) -> LoaderError:
    """Return the error for data that no format recognises."""
    kinds = f"Data is {'; '.join(each.TITLE for each in reversed(known))}. Pickles are never read."
    if source.path.name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz")):
        return LoaderError(f"{source} is an archive. Unpack it, and give the folder.")
    if not source.is_folder:
        return LoaderError(f"{source} is in no known format. {kinds}")
    for file in source.files:
        if any(each.claims(file) for each in known):
            return LoaderError(f"{source} has no train{file.suffix}. Give one file, such as {file}.")
    found = listed([file.name for file in source.files]) or "nothing"
    return LoaderError(f"{source} holds no data that can be read, but {found}. {kinds}")
