"""The format ``"pack"``: a folder with all decoded samples in one .npy file, and a manifest."""

from __future__ import annotations

import json
import shutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.base import Format, is_padded, stored_reader
from veles_lite.loader.formats.dataset import (
    ArraySamples,
    Dataset,
    digests_of,
    fingerprint,
    read_all,
    refuse_non_finite,
)
from veles_lite.loader.formats.named_arrays import checked_samples
from veles_lite.loader.formats.npy import map_npy
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.formats.source import Source
from veles_lite.loader.formats.tables import TableFormat
from veles_lite.loader.formats.tables.datasets import fit_packed
from veles_lite.settings import integer
from veles_lite.support.dtypes import largest_exact_integer
from veles_lite.support.files import replacing
from veles_lite.tasks import Masks
from veles_lite.tasks.masks import UNLABELLED

MANIFEST, _SAMPLES, _ANSWERS, _WEIGHTS = "pack.json", "samples.npy", "answers.npy", "weights.npy"
_GROUPS, _TIMES = "groups.npy", "times.npy"
_FILES = (_SAMPLES, _ANSWERS, _WEIGHTS, _GROUPS, _TIMES, MANIFEST)
_FORMAT, _VERSION = "veles_lite pack", 1
_MAX_MANIFEST_BYTES = 1 << 26


class PackFormat(Format):
    """Opens a pack. The reader that it returns is that of the data which was packed."""

    NAME, TITLE, PRIORITY = "pack", "packed data", -1
    IS_FOLDER = True

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return (source.is_folder or source.path.name == MANIFEST) and (source.folder / MANIFEST).is_file()

    @classmethod
    def open(cls, source: Source) -> Dataset:
        source.take(source.folder / name for name in _FILES)
        manifest = _read_manifest(source.folder)
        dataset = _read_pack(source.folder, manifest, source.findings)
        fit_packed(dataset, map_npy(source.folder / _SAMPLES), source, TableFormat)
        # A setting that agrees with how the pack was made draws no warning that it has no effect.
        packed_with = manifest["reader"].get("table", {}) | manifest["reader"] | manifest.get("settings", {})
        if form := dataset.reader.form:
            packed_with["steps"] = form.steps_of(dataset.samples.shape[1:])
        source.used.update(
            name for name, value in _as_json(source.settings).items() if packed_with.get(name) == value
        )
        return dataset


def _as_json(settings: Settings) -> dict[str, Any]:
    """Return the user's settings as they would come back from JSON."""
    return json.loads(json.dumps(settings.changed, default=str))


def _write_manifest(folder: Path, **entries: Any) -> None:
    with replacing(folder / MANIFEST) as temporary:
        text = json.dumps({"format": _FORMAT, "version": _VERSION, **entries}, indent=1)
        temporary.write_text(text + "\n", encoding="utf-8")


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Read a pack's manifest, and check its format and its version."""
    path = folder / MANIFEST
    try:
        with path.open("rb") as file:
            manifest = json.loads(file.read(_MAX_MANIFEST_BYTES))
    except (ValueError, RecursionError) as error:
        raise LoaderError(f"{path} is damaged: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise LoaderError(f"{path} is not the manifest of a pack.")
    if manifest.get("version") != _VERSION:
        raise LoaderError(
            f"{folder} is a pack of version {manifest.get('version')!r}; this veles_lite reads {_VERSION}."
        )
    return manifest


def check_destination(folder: Path) -> None:
    """Raise `LoaderError` unless `folder` is new, empty or an unfinished pack."""
    if (folder / MANIFEST).is_file():
        if _read_manifest(folder).get("complete"):
            raise LoaderError(f"{folder} is a pack already. Remove it, or choose another destination.")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LoaderError(f"{folder} exists and is not empty. Choose another destination.")


def write_pack(
    dataset: Dataset, folder: Path, settings: Settings, threads: int | None, advance: Callable[[int], None]
) -> None:
    """Write `dataset` into `folder`, and remove the files again if that fails."""
    samples, is_new = dataset.samples, not folder.exists()
    _write_manifest(folder, complete=False)  # If the process is killed, this marks the pack as unfinished.
    try:
        for leftover in folder.glob(".*.npy.*.partial"):
            leftover.unlink()
        dtype = samples.dtype if samples.dtype in (np.uint8, np.float64) else np.dtype(np.float32)
        if (dataset.reader.n_tokens or 0) > largest_exact_integer(np.dtype(np.float32)):
            dtype = np.dtype(np.float64)  # Float32 would round the highest tokens.
        needed = len(samples) * samples.sample_bytes // samples.dtype.itemsize * dtype.itemsize
        if needed > (free := shutil.disk_usage(folder).free):  # A full disk would crash a memory map.
            raise LoaderError(f"The pack takes {needed:,} bytes, and {folder} has room for {free:,}.")
        with replacing(folder / _SAMPLES) as temporary:
            try:
                checksum = _write_samples(dataset, temporary, dtype, threads, advance)
            except BaseException as error:  # Windows cannot delete a file that these frames still map.
                traceback.clear_frames(error.__traceback__)
                raise
        times = np.stack(list(dataset.times.values())) if dataset.times else None
        arrays = {
            _ANSWERS: dataset.answers,
            _WEIGHTS: dataset.weights,
            _GROUPS: dataset.groups,
            _TIMES: times,
        }
        for name, values in arrays.items():
            if values is not None:
                with replacing(folder / name) as temporary, temporary.open("wb") as file:
                    np.save(file, values, allow_pickle=False)
        _write_manifest(
            folder,
            complete=True,
            class_lengths=dataset.class_lengths,
            has_answers=dataset.answers is not None,
            has_weights=dataset.weights is not None,
            label_names=dataset.label_names,
            has_groups=dataset.groups is not None,
            times=list(dataset.times),
            targets=dataset.targets,
            reader=dataset.reader.to_stored(),
            settings=_as_json(settings),
            skipped=dataset.skipped,
            checksum=checksum,
            answer_source=dataset.answer_source,
            findings={"facts": dataset.findings.facts, "doubts": dataset.findings.warnings},
        )
    except BaseException:
        for name in _FILES:
            (folder / name).unlink(missing_ok=True)
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _write_samples(
    dataset: Dataset, path: Path, dtype: np.dtype, threads: int | None, advance: Callable[[int], None]
) -> str:
    """Decode the samples into an .npy file, and return the checksum of the data set."""
    mapped = np.lib.format.open_memmap(path, "w+", dtype, dataset.samples.shape)
    read_all(dataset.samples, mapped, threads, advance)
    refuse_non_finite(ArraySamples([mapped]), dtype, dataset.description, is_padded(dataset.reader))
    mapped.flush()
    return fingerprint(digests_of(ArraySamples([mapped])), dataset.answers, dataset.weights)


def _read_pack(folder: Path, manifest: dict[str, Any], findings: Findings) -> Dataset:
    """Open the files of a pack, and check them against its manifest."""
    if manifest.get("complete") is not True:
        raise LoaderError(f"{folder} is an unfinished pack. Run the pack command again.")
    mapped = checked_samples(map_npy(folder / _SAMPLES), str(folder / _SAMPLES))
    samples = ArraySamples([mapped])
    samples.prefers_streaming = True

    def read_if_listed(name: str, key: str) -> np.ndarray | None:
        return np.array(map_npy(folder / name)) if manifest.get(key) else None

    answers, weights = read_if_listed(_ANSWERS, "has_answers"), read_if_listed(_WEIGHTS, "has_weights")
    groups, times = read_if_listed(_GROUPS, "has_groups"), read_if_listed(_TIMES, "times")
    try:
        lengths, names = manifest["class_lengths"], manifest["label_names"]
        reader = stored_reader(manifest["reader"])
        is_intact = len(lengths) == 3 and sum(lengths) == len(samples)
        findings.facts += map(str, manifest.get("findings", {}).get("facts", ()))
        findings.warnings += map(str, manifest.get("findings", {}).get("doubts", ()))
        dates = {} if times is None else dict(zip(map(str, manifest["times"]), times, strict=True))
        if "checksum" in manifest:
            samples.digests = digests_of(samples)
            is_intact &= manifest["checksum"] == fingerprint(samples.digests, answers, weights)
        lengths = [integer(0).convert(length) for length in lengths]
        if answers is not None:
            is_intact &= len(answers) == len(samples)
            labels = answers[answers != UNLABELLED] if reader.masks else answers
            is_intact &= not names or bool(labels.min() >= 0 and labels.max() < len(names))
        is_intact &= all(x is None or x.shape == (len(samples),) for x in (weights, groups, *dates.values()))
    except (AttributeError, KeyError, TypeError, ValueError):
        is_intact = False
    if not is_intact:
        raise LoaderError(
            f"{folder} is damaged: its files do not agree with {MANIFEST}. Pack the data again."
        )
    return Dataset(
        samples,
        answers,
        reader,
        class_lengths=lengths,
        label_names=names,
        targets=manifest.get("targets") or (Masks.NAME if reader.masks else None),
        description=str(folder),
        answer_source=str(manifest.get("answer_source", "")),
        weights=weights,
        groups=groups,
        times=dates,
    )
