"""Data sets of named arrays: in memory, in an .npz, or as .npy files. Nothing is ever unpickled."""

from __future__ import annotations

import functools
import io
import math
import re
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from operator import length_hint
from pathlib import Path
from typing import IO, Any

import numpy as np

from veles_lite._support.files import cache_folder
from veles_lite._support.spelling import nearest_hint
from veles_lite.error import LoaderError
from veles_lite.loader._findings import Findings, counted, listed
from veles_lite.loader.formats.dataset import MOST_SAMPLE_VALUES, MOST_SAMPLES, PARTS, ArraySamples, Dataset
from veles_lite.loader.formats.decoding import Upload
from veles_lite.loader.formats.set_names import split_name
from veles_lite.memory import aligned_zeros

NAMES = tuple(f"{side}_{part}" for part in reversed(PARTS) for side in "xy")
_WEIGHTS, LENGTHS = (tuple(f"{side}_{part}" for part in PARTS) for side in ("w", "lengths"))
#: The largest array that is unpacked or decoded, as opposed to mapped.
MOST_UNPACKED_BYTES = 1 << 36
_SIDES = {
    **dict.fromkeys(("x", "images", "data", "features", "inputs"), "x"),
    **dict.fromkeys(("y", "labels", "targets"), "y"),
    **dict.fromkeys(("lengths", "length", "lens", "len"), "lengths"),
}
#: Planes in front are a doubt if the last axis is at most this long, and the pictures are not square.
_MOST_SENSORS = 16
#: Deflate cannot shrink data by more than this.
_BEST_COMPRESSION = 1032
_READ_BYTES = 1 << 22
_IF_SEQUENCES = 'For sequences, set layout="NTC", or "NCT" if the channels come first.'
_BAD_HEADER = (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError)
_DAMAGE = (*_BAD_HEADER, EOFError, OSError, zlib.error, zipfile.BadZipFile)


def standard_name(name: str) -> str:
    """``"x_valid"`` for ``X_val``, ``dev_x`` or ``val_images``. A name without such a meaning stays."""
    if name.lower() in ("x", "y", "lengths"):
        return f"{name.lower()}_train"
    found = split_name(re.sub(r"(?i)^([xy])(?=train|test|val|dev)", r"\1_", name))
    if found is None or len(found.rest) != 1 or found.rest[0] not in _SIDES:
        return name
    return f"{_SIDES[found.rest[0]]}_{found.part}"


def choose_arrays(names: Iterable[str], who: object, findings: Findings) -> dict[str, str]:
    """Which of the `names` in a file or folder stands for each of `NAMES`. The others are a doubt."""
    names = sorted(names, key=lambda name: (name.lower() not in NAMES, len(name)))
    chosen: dict[str, str] = {}
    for name in sorted(names, key=lambda name: standard_name(name).endswith("eval")):
        side, _, part = standard_name(name).partition("_")
        if part == "eval":
            part = "test" if f"{side}_valid" in chosen else "valid"
        if f"{side}_{part}" in (*NAMES, *_WEIGHTS, *LENGTHS):
            chosen.setdefault(f"{side}_{part}", name)
    for part in ("valid", "test"):  # A loosely named array without its other half is no set.
        pair = [key for key in (f"x_{part}", f"y_{part}") if key in chosen]
        if len(pair) == 1 and "y_train" in chosen and chosen[pair[0]].lower() not in NAMES:
            del chosen[pair[0]]
    if unused := [name for name in names if name not in chosen.values()]:
        findings.doubt(f"Not used of {who}: {listed(unused)}. The arrays that count are {', '.join(NAMES)}.")
    return chosen


def scratch_array(shape: tuple[int, ...], dtype: Any, who: object) -> np.ndarray:
    """Room for unpacked data: in memory or, beyond the budget, in a file that vanishes with it."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes > MOST_UNPACKED_BYTES:
        raise LoaderError(
            f"{who} would unpack to {nbytes:,} bytes; the limit is {MOST_UNPACKED_BYTES:,}. "
            "Larger data has to be a pack or .npy files."
        )
    if nbytes <= memory_budget():
        return aligned_zeros(shape, dtype)
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def memory_budget() -> int:
    """The bytes that a data set may take on the host: a quarter of its memory."""
    import psutil

    return psutil.virtual_memory().total // 4


def read_stream(stream: Any, shape: tuple[int, ...], dtype: np.dtype, stored: int, who: object) -> np.ndarray:
    """The array that fills the rest of a stream, which takes `stored` bytes on disk."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > stored * _BEST_COMPRESSION:
        raise LoaderError(f"{who} claims {nbytes:,} bytes of data, which its {stored:,} bytes cannot hold.")
    array = scratch_array(shape, dtype, who)
    view = array.reshape(-1).view(np.uint8)
    for start in range(0, nbytes, _READ_BYTES):
        piece = view[start : start + _READ_BYTES]
        if (count := stream.readinto(piece)) < len(piece):
            raise LoaderError(f"{who} is cut short: it has {start + count:,} of {nbytes:,} bytes of data.")
    if stream.read(1):
        raise LoaderError(f"{who} holds more than the {nbytes:,} bytes of data that its header announces.")
    return array


def map_file(path: Path, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> np.ndarray:
    """The array that fills the rest of a file, mapped."""
    nbytes, present = math.prod(shape) * dtype.itemsize, path.stat().st_size - offset
    if present != nbytes:
        fault = "is cut short" if present < nbytes else "is damaged"
        raise LoaderError(
            f"{path} {fault}: its header claims {nbytes:,} bytes of data, and it has {present:,}."
        )
    return np.memmap(path, dtype, "r", offset, shape) if nbytes else np.empty(shape, dtype)


def _npy_header(stream: IO[bytes], who: object) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    if dtype.hasobject:
        raise LoaderError(
            f"{who} holds Python objects, which only unpickling could read, and that can run code. "
            "Save numbers or text instead, such as array.astype(str), and pad sequences with NaN."
        )
    if min(shape, default=0) < 0:
        raise ValueError(f"a shape of {shape}")
    return shape[::-1] if is_fortran else shape, is_fortran, dtype


def map_npy(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as stream:
            shape, is_fortran, dtype = _npy_header(stream, path)
            array = map_file(path, shape, dtype, stream.tell())
    except _DAMAGE as error:
        raise LoaderError(f"{path} cannot be read as an .npy file: {error}") from None
    return array.T if is_fortran else array


def uploaded_npy(upload: Upload) -> np.ndarray:
    try:
        return _read_npy(io.BytesIO(upload.content), len(upload.content), upload)
    except _DAMAGE as error:
        raise LoaderError(f"{upload} cannot be read as an .npy file: {error}") from None


def _read_npy(stream: IO[bytes], stored: int, who: object) -> np.ndarray:
    shape, is_fortran, dtype = _npy_header(stream, who)
    array = read_stream(stream, shape, dtype, stored, who)
    return array.T if is_fortran else array


def read_npz(path: Path, findings: Findings) -> dict[str, np.ndarray]:
    """The arrays of a data set; others in the file are not read."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            for standard, name in choose_arrays(members, path, findings).items():
                with archive.open(members[name]) as stream:
                    arrays[standard] = _read_npy(stream, members[name].compress_size, f"{name} in {path}")
    except (*_DAMAGE, RuntimeError) as error:
        raise LoaderError(f"{path} is damaged, or no .npz file: {error}") from None
    if "x_train" not in arrays:
        raise LoaderError(f"{path} has no array x_train. It has: {', '.join(members) or 'nothing'}.")
    return arrays


def shaped(x: np.ndarray, layout: str) -> np.ndarray:
    """Samples as the loader wants them: numbers as rows of one, and images as height x width x channels."""
    if x.ndim in (1, 3):
        return x[..., None]
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 and layout == "NCHW" else x


def checked_samples(x: Any, who: str) -> np.ndarray:
    try:
        x = np.asanyarray(x)
    except ValueError:
        raise LoaderError(f"The samples of {who} differ in shape. {_IF_SEQUENCES}") from None
    if x.dtype.kind not in "buif" or x.ndim == 0:
        raise LoaderError(f"{who} must be an array of numbers, not {x.shape} {x.dtype}.")
    require_holdable(x.shape, who)
    return x


def require_holdable(shape: tuple[int, ...], who: str) -> None:
    if not 0 < math.prod(shape[1:]) <= MOST_SAMPLE_VALUES or shape[0] > MOST_SAMPLES:
        raise LoaderError(
            f"{who} has the shape {shape}. A sample holds 1 to {MOST_SAMPLE_VALUES:,} values, "
            f"and there are at most {MOST_SAMPLES:,}."
        )


def named_arrays(given: Mapping[str, Any], who: str) -> dict[str, Any]:
    """`given` under the standard names, once it is known that samples and answers go together."""
    arrays = {standard_name(name): array for name, array in given.items() if array is not None}
    for name in set(arrays) - {*NAMES, *_WEIGHTS, *LENGTHS}:
        raise LoaderError(f"{who} has the unknown array {name!r}. {nearest_hint(name, NAMES)}")
    if "x_train" not in arrays:
        raise LoaderError(f"{who} has no x_train.")
    for part in PARTS if any(name[0] == "y" for name in arrays) else ():
        x, y = arrays.get(f"x_{part}"), arrays.get(f"y_{part}")
        if (x is None) != (y is None):
            raise LoaderError(f"{who} has {'xy'[x is None]}_{part} but no {'yx'[x is None]}_{part}.")
        if (samples := length_hint(x)) != (labels := length_hint(y)):
            raise LoaderError(
                f"{who} has {samples:,} samples in x_{part}, but {labels:,} labels in y_{part}."
            )
    return arrays


def from_arrays(
    given: Mapping[str, Any], who: str, layout: str | None = None, findings: Findings | None = None
) -> Dataset:
    """A data set from ``x_train``, ``y_train`` and their like."""
    arrays, findings = named_arrays(given, who), findings or Findings()
    xs = {p: checked_samples(arrays[f"x_{p}"], f"x_{p} of {who}") for p in PARTS if f"x_{p}" in arrays}
    train = xs["train"]
    for part, x in xs.items():
        if (x.shape[1:], x.dtype == np.uint8) != (train.shape[1:], train.dtype == np.uint8):
            raise LoaderError(
                f"{who} has samples of {x.shape[1:]} {x.dtype} in x_{part}, "
                f"but of {train.shape[1:]} {train.dtype} in x_train."
            )
    if unused := [name for name in LENGTHS if name in arrays]:
        findings.doubt(f"Not used of {who}: {listed(unused)}. {_IF_SEQUENCES}")
    layout = layout or _guess_layout(train.shape, findings)
    samples = ArraySamples([shaped(x, layout) for x in xs.values()])
    counts = {part: len(x) for part, x in xs.items()}
    return with_answers(samples, counts, arrays, who, {"kind": "arrays", "layout": layout}, findings)


def with_answers(
    samples: ArraySamples,
    counts: Mapping[str, int],
    arrays: Mapping[str, Any],
    who: str,
    reader: dict[str, Any],
    findings: Findings,
) -> Dataset:
    """`counts` are those of the `samples` in each part that has any."""
    ys = {p: _alike(arrays[f"y_{p}"], f"y_{p} of {who}") for p in PARTS if f"y_{p}" in arrays}
    if len({(y.shape[1:], y.dtype.kind in "US") for y in ys.values() if len(y)}) > 1:
        raise LoaderError(
            f"The arrays {', '.join(f'y_{part}' for part in ys)} of {who} differ in shape or type."
        )
    return Dataset(
        samples,
        [counts.get(part, 0) for part in PARTS],
        np.concatenate([y for y in ys.values() if len(y)] or [ys["train"]]) if ys else None,
        who,
        reader=reader,
        findings=findings,
        answer_source="y_train",
        name_of=namer(counts),
        weights=weights_in(arrays, who),
    )


def weights_in(arrays: Mapping[str, Any], who: str) -> np.ndarray | None:
    """One for each sample, from ``w_train`` and its like. In a set that has none, each counts once."""
    if arrays.keys().isdisjoint(_WEIGHTS):
        return None
    parts = []
    for part in PARTS:
        count = length_hint(arrays.get(f"x_{part}"))
        parts.append(given := np.asarray(arrays.get(f"w_{part}", np.ones(count))))
        if given.shape != (count,) or given.dtype.kind not in "buif":
            raise LoaderError(
                f"w_{part} of {who} must hold a number for each of {count:,} samples, not {given.shape} "
                f"{given.dtype}."
            )
    return np.concatenate(parts, dtype=float)


def _alike(answers: Any, who: str) -> np.ndarray:
    try:
        return np.asarray(answers)
    except ValueError:
        shapes = [np.asarray(answer, object).shape for answer in answers]
        odd = next((index for index, shape in enumerate(shapes) if shape != shapes[0]), 0)
        raise LoaderError(f"Row {odd} of {who} has the shape {shapes[odd]}, and row 0 {shapes[0]}.") from None


def namer(counts: Mapping[str, int]) -> Callable[[int], str]:
    return functools.partial(_row_name, counts)


def _row_name(lengths: Mapping[str, int], index: int) -> str:
    for part, length in lengths.items():
        if index < length:
            return f"sample {index} of x_{part}"
        index -= length
    raise IndexError(index)


def _guess_layout(shape: tuple[int, ...], findings: Findings) -> str:
    if len(shape) == 3:
        findings.say(f"Samples of {shape[1]} x {shape[2]} are taken for grey pictures. {_IF_SEQUENCES}")
    if len(shape) != 4:
        return "NHWC"
    _, first, middle, last = shape
    if first in (1, 3) and last > 4:
        layout, other, is_odd = "NCHW", "NHWC", last <= _MOST_SENSORS and middle != last
    else:
        layout, other, is_odd = "NHWC", "NCHW", first < middle == last > 4
    if is_odd or layout == "NCHW":
        height, width, channels = (middle, last, first) if layout == "NCHW" else shape[1:]
        end = "last" if layout == "NCHW" else "first"
        (findings.doubt if is_odd else findings.say)(
            f"Samples of {first} x {middle} x {last} are taken for pictures of {height} x {width} with "
            f"{counted(channels, 'channel')}. If the {end} axis has the channels, set layout={other!r}."
        )
    return layout
