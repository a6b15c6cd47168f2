"""What both kinds of request share: their limits, and the way from bytes to checked samples."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Callable
from operator import length_hint
from typing import Any, NamedTuple, NoReturn

import numpy as np
from starlette.exceptions import HTTPException
from starlette.responses import Response

from veles_lite.error import BadFormatError
from veles_lite.loader.formats.base import is_padded
from veles_lite.loader.formats.sequences.given import as_batch
from veles_lite.prediction import Model

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_LONG_JSON_BYTES = 1 << 20


class Question(NamedTuple):
    samples: np.ndarray
    #: Makes the response from the net's answers.
    reply: Callable[[np.ndarray], Response]


@dataclasses.dataclass(frozen=True)
class Limits:
    body_bytes: int
    samples: int
    requests: int

    def check_bytes(self, count: int, who: object = "The body") -> None:
        if count > self.body_bytes:
            raise HTTPException(413, f"{who} is above the limit of {self.body_bytes:,} bytes.")

    def check_samples(self, count: int) -> None:
        if count > self.samples:
            raise HTTPException(
                413, f"{count:,} samples are above the limit of {self.samples:,} in a request."
            )
        if not count:
            raise BadFormatError("The request holds no samples.")

    def unpacked(self, packed: bytes, who: object) -> bytes:
        try:
            data = (stream := zlib.decompressobj(_GZIP_OR_ZLIB)).decompress(packed, self.body_bytes + 1)
        except zlib.error as error:
            raise BadFormatError(f"{who} cannot be unpacked: {error}.") from None
        self.check_bytes(len(data), f"{who}, unpacked,")
        if not stream.eof or stream.unused_data:
            raise BadFormatError(f"{who} is cut short, or more than one packed stream.")
        return data


def parsed(text: bytes) -> Any:
    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is no finite number")

    # The parser holds up the event loop's thread too, unless it calls Python now and then.
    number = (lambda digits: float(digits)) if len(text) > _LONG_JSON_BYTES else None
    whole = (lambda digits: int(digits)) if number else None
    try:
        return json.loads(text, parse_constant=refuse, parse_float=number, parse_int=whole)
    except (ValueError, RecursionError) as error:
        raise BadFormatError(f"The body is not valid JSON: {error}.") from None


def numbers(values: Any, who: str) -> np.ndarray:
    try:
        return np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise BadFormatError(f"{who} must be numbers, in lists of equal length.") from None


def sequences_or_numbers(values: Any, who: str, model: Model) -> Any:
    """A list of ndarrays, if they are sequences that differ in length."""
    if (
        is_padded(model._preprocessing.reader)
        and isinstance(values, list)
        and all(isinstance(x, list) for x in values)
    ):
        items = [numbers(item, who) for item in values]
        return items if len({item.shape for item in items}) > 1 else np.array(items)
    return numbers(values, who)


def checked(given: Any, who: str, model: Model, limits: Limits) -> np.ndarray:
    """Only numbers may come here: a model would take text for the paths of files."""
    if isinstance(given, np.ndarray) and given.dtype.kind not in "buif":
        raise BadFormatError(f"{who} must be numbers, not {given.dtype}.")
    if isinstance(given, np.ndarray) and given.shape[:1] == (0,):
        limits.check_samples(0)
    if (form := model._preprocessing.reader.form) is not None:  # Before padding makes them larger.
        limits.check_samples(length_hint(as_batch(given, form, model.sample_shape), 1))
    samples, intake = model._checked(model._in_our_layout(given), who)
    limits.check_samples(len(samples))
    return samples.astype(intake.dtype, copy=False)


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    """In ASCII, which can also spell the broken text that a request may hold."""
    return Response(json.dumps(content) + "\n", status, headers, "application/json")
