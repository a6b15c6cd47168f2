"""The readers of data sets, and how a path chooses among them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from veles_lite._support.spelling import nearest_hint
from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader._findings import Findings, listed
from veles_lite.loader.formats import arrays, binary, folders, masks, packs, pictures, sequences, tables
from veles_lite.loader.formats.dataset import Dataset, visible
from veles_lite.loader.formats.decoding import is_picture
from veles_lite.loader.formats.options import KIND_OF, Options
from veles_lite.loader.formats.sequences.form import LAYOUTS, Form
from veles_lite.loader.formats.set_names import by_part, purposes
from veles_lite.loader.formats.tables.frames import is_frame

_GIVEN = "the given arrays"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a missing path, and what the operating system refuses, into errors that name the file."""
    try:
        if not path.exists():
            neighbours = [entry.name for entry in visible(path.parent)] if path.parent.is_dir() else []
            hint = nearest_hint(path.name, neighbours)
            raise LoaderError(f"There is no file or folder {path}." + f" {hint}" * hint.startswith("Did"))
        yield
    except OSError as error:
        raise LoaderError(f"{error.filename or path} cannot be used: {error.strerror or error}.") from None


def open_dataset(source: Any, options: Options, targets: str | None = None) -> Dataset:
    """The data set at a path, in a data frame or in a dict of arrays. Images are not decoded yet."""
    if is_frame(source) or isinstance(source, Mapping):
        dataset = _open_given({"x_train": source} if is_frame(source) else source, options, targets)
    elif not source:
        raise ConfigError("There is no data to load: give --data PATH, or data_path in loader_config.")
    else:
        with reading(path := Path(source).expanduser()):
            dataset = (_open_folder if path.is_dir() else _open_file)(path, options, targets)
    if sequences.has_a_class_for_each_step(dataset, targets):
        targets = "masks"
    if targets == "masks" and "masks" not in dataset.reader and dataset.reader["kind"] == "arrays":
        dataset.answers = sequences.unlabelled_beyond_the_ends(dataset)
        dataset = dataset if dataset.answers is None else masks.with_masks(dataset, options.ignore_label)
    kinds = {dataset.reader["kind"], *{"table", "masks"}.intersection(dataset.reader)}
    form = Form.of(dataset.reader)
    if options.layout in LAYOUTS and (form and form.layout) != options.layout:
        raise LoaderError(
            f"layout={options.layout!r} is for arrays, and cannot change {dataset.description}."
        )
    kinds |= {"sequences"} if form and form.steps_of(dataset.samples.shape[1:]) == options.steps else set()
    for name, kind in KIND_OF.items():
        value, used = getattr(options, name), dataset.reader.get(name)
        is_frozen = dataset.samples.prefers_streaming and kind == "images" and used is not None
        differs = used != (list(value) if isinstance(value, tuple) else value)
        if value and (kind not in kinds or (is_frozen and differs)):
            dataset.findings.doubt(f"{name}={value!r} has no effect on {dataset.description}.")
    return dataset


def _open_given(given: Mapping[str, Any], options: Options, targets: str | None) -> Dataset:
    named = arrays.named_arrays(given, _GIVEN)
    if is_frame(named["x_train"]):
        return tables.frames_dataset(named, _GIVEN, options, targets)
    return _of_arrays(named, _GIVEN, options)


def _of_arrays(
    given: Mapping[str, Any], who: str, options: Options, findings: Findings | None = None
) -> Dataset:
    if options.layout in LAYOUTS:
        return sequences.sequence_dataset(given, who, options, findings or Findings())
    return arrays.from_arrays(given, who, options.layout, findings)


def _open_file(path: Path, options: Options, targets: str | None) -> Dataset:
    name, findings = path.name.lower(), Findings()
    if name.endswith(".npz"):
        return _of_arrays(arrays.read_npz(path, findings), str(path), options, findings)
    if name.endswith(tables.TABLE_SUFFIXES):
        return tables.table_dataset({"train": path}, str(path), options, targets)
    if _is_member(path.name):
        return _open_folder(path.parent, options, targets)
    if name.endswith(".npy"):
        return _of_arrays({"x_train": arrays.map_npy(path)}, str(path), options)
    if name.endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise LoaderError(f"{path} is a workbook. Save its sheet as CSV.")
    if name.endswith((".zip", ".tar", ".tgz", ".tar.gz")):
        raise LoaderError(f"{path} is an archive. Unpack it, and give the folder.")
    raise LoaderError(
        f"{path} is in no known format. Data is a folder of images, a .csv or .tsv table, an .npz, "
        "or a folder of .npy, IDX or CIFAR-10 files. Pickles are never read."
    )


def _is_array(name: str) -> bool:
    return name.endswith(".npy") and arrays.standard_name(name.removesuffix(".npy")) in arrays.NAMES


def _is_member(name: str) -> bool:
    """Whether a file is one of several that make up the data set of their folder."""
    return name == packs.MANIFEST or any(
        (_is_array(name), binary.IDX_NAME.search(name), binary.CIFAR_NAME.match(name))
    )


def _open_folder(folder: Path, options: Options, targets: str | None) -> Dataset:
    entries = visible(folder)
    files = [Path(entry.path) for entry in entries if not entry.is_dir()]
    if folder / packs.MANIFEST in files:
        return packs.pack_dataset(folder)
    if any(binary.IDX_NAME.search(file.name) for file in files):
        given, labels = binary.idx_arrays(folder, files)
        return dataclasses.replace(_of_arrays(given, str(folder), options), answer_source=labels)
    if any(binary.CIFAR_NAME.match(file.name) for file in files):
        return binary.cifar_dataset(folder, files)
    if any(file.name == "data_batch_1" for file in files):
        raise LoaderError(f"{folder} is CIFAR-10 in pickles, which are never read. Get its binary version.")
    if any(_is_array(file.name) for file in files):
        findings = Findings()
        chosen = arrays.choose_arrays(
            (file.stem for file in files if file.suffix == ".npy"), folder, findings
        )
        mapped = {standard: arrays.map_npy(folder / f"{name}.npy") for standard, name in chosen.items()}
        return _of_arrays(mapped, str(folder), options, findings)
    sheets = [file.name for file in files if file.name.lower().endswith(tables.TABLE_SUFFIXES)]
    parts = by_part(sheets, folder, has_suffix=True)
    inner = [Path(entry.path) for entry in entries if entry.is_dir()]
    # Unpacking an archive leaves such a wrapper.
    is_wrapper = len(inner) == 1 and not inner[0].is_symlink() and all(file.exists() for file in files)
    is_wrapper = is_wrapper and not any(is_picture(entry.name) for entry in (*entries, *visible(inner[0])))
    if is_wrapper and ("train" not in parts or any(folders.find_images(inner[0]))):
        return _open_folder(inner[0], options, targets)
    listing = folders.list_pictures(folder, options.splits, targets != "input")
    if listing.pairs is not None:
        return masks.mask_dataset(listing.pairs, str(folder), options, listing.findings)
    has_pictures = bool(listing.parts["train"])
    if not has_pictures or (len(listing.classes) < 2 and targets != "input"):
        if "train" in parts:
            return _open_tables(folder, parts, sheets, has_pictures, options, targets)
        if has_pictures and len(sheets) == 1 and tables.names_pictures(folder / sheets[0], options):
            return _open_tables(folder, {"train": sheets[0]}, sheets, True, options, targets)
        if sheets and len(files) == len(entries) and not has_pictures:
            raise LoaderError(
                f"{folder} has no train.csv. Give the table itself, such as {folder / sheets[0]}."
            )
    return pictures.folder_dataset(listing, str(folder), options)


def _open_tables(
    folder: Path,
    parts: Mapping[str, str],
    sheets: list[str],
    has_pictures: bool,
    options: Options,
    targets: str | None,
) -> Dataset:
    dataset = tables.table_dataset(
        {part: folder / name for part, name in parts.items()}, str(folder), options, targets
    )
    dataset.findings.facts.insert(0, f"Tables: {purposes(parts)}.")
    unused = [
        name
        for name in sheets
        if name not in parts.values() and not name.upper().startswith(("README", "LICENSE"))
    ]
    if unused := unused + ["its pictures"] * (has_pictures and dataset.reader["kind"] == "table"):
        dataset.findings.doubt(f"Not used of {folder}: {listed(unused)}.")
    return dataset
