"""Reads data sets. `open_dataset` is the entry point, which the built-in loaders, `describe` and `pack` call.

Each kind of data, such as image folders or tables, is a subclass of `Format` (in ``base.py``). A format
examines the user's files through a `Source` (in ``source.py``), and returns a `Dataset` (in ``dataset.py``).
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader.formats.base import Format, formats
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.formats.files import reporting_file_errors
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.formats.source import Source, SourceOptions
from veles_lite.loader.formats.tables.table import is_frame
from veles_lite.loader.stored_run import stored_run
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import listed

# Defining a subclass of Format or Options registers it. All modules of this package are imported here, so
# that a new format needs no entry in any list.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def open_dataset(data: Any, settings: Settings, targets: str | None = None) -> Dataset:
    """Open the data set at a path, in a data frame or in a dict of arrays.

    `targets` is the name of the task, or None if the data is to decide. Image samples are not decoded yet.
    """
    if is_frame(data):
        data = {"x_train": data}
    if isinstance(data, Mapping):
        return _open_source(Source(data, settings, targets, stored_run()))
    if not data:
        raise ConfigError("There is no data to load: give --data PATH, or data_path in loader_config.")
    path = Path(data).expanduser()
    with reporting_file_errors(path):
        return _open_source(Source(path, settings, targets, stored_run()))


def _open_source(source: Source) -> Dataset:
    """Open `source` with the format that recognises it, and check that all files and settings were used."""
    try:
        with source.findings.attaching_warnings():  # An error in this block also shows the warnings so far.
            format_class = _detect_format(source)
            dataset = format_class.open(source)
            source.refuse_untaken_files(format_class.TITLE)
    except LoaderError as error:
        source.mention_annotations(error)
        raise
    dataset.description = dataset.description or str(source)
    dataset.findings = source.findings
    if source.stored is not None:  # A resumed run keeps its task, unless the format names one.
        dataset.targets = dataset.targets or source.stored.targets
    for name, value in source.settings.changed.items():
        if name not in source.used:
            dataset.findings.add_warning(f"{name}={value!r} has no effect on {dataset.description}.")
    return dataset


def _detect_format(source: Source) -> type[Format]:
    """Return the first format that recognises `source`. The setting ``format`` narrows the choice to one."""
    by_name = {each.NAME: each for each in formats()}
    requested = source.options(SourceOptions).format
    if requested is not None and requested not in by_name:
        raise ConfigError(f"There is no format {requested!r}. {nearest_hint(requested, by_name)}")
    candidates = list(by_name.values()) if requested is None else [by_name[requested]]
    while True:
        for candidate in candidates:
            if candidate.recognises(source):
                return candidate
        subfolder = source.only_subfolder
        if subfolder is None:
            break
        source.path = subfolder  # Unpacking an archive often wraps the data in a further folder.
    if requested is None or source.is_folder:
        raise _unrecognised_error(source, candidates)
    if by_name[requested].IS_FOLDER:
        raise LoaderError(f"The format {requested!r} needs a folder, and {source} is not one.")
    return by_name[requested]  # The user knows best what a file with an unusual suffix holds.


def _unrecognised_error(source: Source, candidates: list[type[Format]]) -> LoaderError:
    """Return the error for data that none of the `candidates` recognises."""
    titles = "; ".join(each.TITLE for each in reversed(candidates))
    expected = f"The loader looked for: {titles}. Pickles are never read."
    if not source.is_folder:
        if source.path.name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz")):
            return LoaderError(f"{source} is an archive. Unpack it, and give the folder.")
        return LoaderError(f"{source} is in no known format. {expected}")
    if not source.files:
        return LoaderError(f"{source} holds no data files. {expected}")
    for file in source.files:
        if any(each.claims(file) for each in candidates):  # It is readable, but not named as a training set.
            return LoaderError(f"{source} has no train{file.suffix}. Give one file, such as {file}.")
    names = listed([file.name for file in source.files])
    return LoaderError(f"{source} holds no data that can be read. Its files are: {names}. {expected}")
