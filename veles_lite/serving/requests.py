"""What both prediction routes share: the limits, and the steps from a request's bytes to its answers."""

from __future__ import annotations

import dataclasses
import json
import math
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from operator import length_hint
from typing import Any, NamedTuple, NoReturn

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from veles_lite.error import BadFormatError
from veles_lite.loader.formats.base import is_padded
from veles_lite.loader.formats.sequence_samples import as_batch
from veles_lite.net.input_checks import sample_name
from veles_lite.serving.batches import Batches
from veles_lite.serving.memory import Reservation

#: With this window size, zlib recognises both kinds of header.
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_UNPACKED_BYTES_PER_STEP = 1 << 22
_LONG_JSON_BYTES = 1 << 20
#: The memory of parsed JSON is estimated from its punctuation. Each character counts as this many bytes.
_BYTES_PER_PUNCTUATION = {b",": 48, b"[": 128, b"{": 256, b":": 128, b'"': 32}
#: While a number is converted to the type of a raw sample, there may be two float64 copies of it.
_BYTES_TO_CONVERT = 16
#: An answer exists up to three times: in its batch, in its request, and while it is denormalised.
_COPIES_OF_AN_ANSWER = 3
#: These are the bytes of a number as JSON text, and as the Python object that the text is made from.
_BYTES_AS_TEXT, _BYTES_AS_OBJECT = 26, 100
_BYTES_AS_BINARY = 4
_NUMBERS_PER_PIECE = 1 << 16


class Reply(NamedTuple):
    """A response whose body is made piece by piece, so that memory can be reserved for each piece."""

    pieces: Generator[bytes, None, None]
    media_type: str = "application/json"
    headers: Mapping[str, str] = {}


@dataclasses.dataclass(frozen=True)
class Limits:
    """The limits that the options of ``veles-lite serve`` set."""

    #: The most bytes and the most samples in one request.
    body_bytes: int
    samples: int
    #: The most requests that may be open at once, and the memory that they share.
    requests: int
    memory_bytes: int
    #: How many seconds a client may keep the server waiting.
    timeout: float

    def check_bytes(self, count: int, who: object = "The body") -> None:
        """Refuse a body or a file of `count` bytes, if that is too many."""
        if count > self.body_bytes:
            raise HTTPException(413, f"{who} is above the limit of {self.body_bytes:,} bytes.")

    def check_samples(self, count: int) -> None:
        """Refuse a request of `count` samples, if that is too many or none."""
        if count > self.samples:
            raise HTTPException(
                413, f"{count:,} samples are above the limit of {self.samples:,} in a request."
            )
        if not count:
            raise BadFormatError("The request holds no samples.")


class Exchange:
    """One open request, with the steps that decode it and compute its answers, on the request's own thread.

    An *answer* is the model's prediction for one sample. Each step reserves memory before it allocates any.
    An argument `who` names the data in error messages.
    """

    def __init__(self, request: Request, batches: Batches, limits: Limits, memory: Reservation) -> None:
        self.request, self.limits, self.memory = request, limits, memory
        self.model, self._batches = batches.model, batches
        output = self.model.trained.output
        #: The number of values in the answer to one sample.
        self.answer_size = math.prod(output.shape[1:])
        #: The bytes that computing one answer takes.
        self.answer_bytes = _COPIES_OF_AN_ANSWER * self.answer_size * output.dtype.itemsize

    def decompress(self, packed: bytes, who: object) -> bytes:
        """Return the contents of gzip or zlib data, which may not grow beyond the limit on a body."""
        max_bytes, stream = self.limits.body_bytes, zlib.decompressobj(_GZIP_OR_ZLIB)
        parts, size = [], 0
        try:
            while not stream.eof and (
                part := stream.decompress(packed, min(max_bytes + 1, _UNPACKED_BYTES_PER_STEP))
            ):
                self.limits.check_bytes(size := size + len(part), f"{who}, unpacked,")
                self.memory.hold(2 * len(part), f"{who}, unpacked,")  # Joining the parts copies them.
                parts.append(part)
                packed = stream.unconsumed_tail
        except zlib.error as error:
            raise BadFormatError(f"{who} cannot be unpacked: {error}.") from None
        if not stream.eof or stream.unused_data:
            raise BadFormatError(f"{who} is cut short, or more than one packed stream.")
        return b"".join(parts)

    def parse_json(self, text: bytes) -> Any:
        """Return the value of the JSON `text`."""

        def refuse(word: str) -> NoReturn:
            raise ValueError(f"{word} is no finite number")

        need = sum(size * text.count(mark) for mark, size in _BYTES_PER_PUNCTUATION.items())
        # The text is held twice as a string. With one non-ASCII character, each may take four bytes.
        need += len(text) * (2 if text.isascii() else 8)
        hooks: dict[str, Any] = {}
        if len(text) > _LONG_JSON_BYTES:
            self.memory.begin_work(need, "The JSON")
            # The C parser holds the GIL, and so stalls the event loop, unless it calls Python now and then.
            hooks = {"parse_float": lambda digits: float(digits), "parse_int": lambda digits: int(digits)}
        else:
            self.memory.hold(need, "The JSON")
        try:
            return json.loads(text, parse_constant=refuse, **hooks)
        except (ValueError, RecursionError) as error:
            raise BadFormatError(f"The body is not valid JSON: {error}.") from None

    def sequences_or_numbers(self, values: object, who: str) -> np.ndarray | list[np.ndarray]:
        """Return `values` as an array, or as a list of arrays if they are sequences of several lengths."""
        takes_sequences = is_padded(self.model.preprocessing.reader)
        if takes_sequences and isinstance(values, list) and all(isinstance(item, list) for item in values):
            items = [as_numbers(item, who) for item in values]
            return items if len({item.shape for item in items}) > 1 else np.array(items)
        return as_numbers(values, who)

    def as_raw_samples(self, given: np.ndarray | list[np.ndarray], who: str) -> np.ndarray:
        """Return `given` as raw samples. They are checked, so the net can take them."""
        model = self.model
        # A model would take text for the paths of files, which a request must not be able to open.
        if isinstance(given, np.ndarray) and given.dtype.kind not in "buif":
            raise BadFormatError(f"{who} must be numbers, not {given.dtype}.")
        if isinstance(given, np.ndarray) and given.shape[:1] == (0,):
            self.limits.check_samples(0)  # This refuses the empty array.
        if (form := model.preprocessing.reader.form) is not None:
            # The samples are sequences. They are counted before padding makes them larger.
            self.limits.check_samples(count := length_hint(as_batch(given, form, model.sample_shape), 1))
            need = _BYTES_TO_CONVERT * count * math.prod(model.sample_shape)
        else:
            array = np.asarray(given)
            is_raw = array.dtype == model.preprocessing.inputs.dtype
            need = array.nbytes if is_raw else _BYTES_TO_CONVERT * array.size
        with self.memory.working(need, who):
            samples, dtype = model.checked(given, who)
            self.limits.check_samples(len(samples))
            self.memory.hold(samples.size * dtype.itemsize, who)
            return samples.astype(dtype, copy=False)

    def compute(self, samples: Sequence[np.ndarray] | np.ndarray, first: int = 0) -> np.ndarray:
        """Wait for the answers to `samples`. The caller must have reserved memory for them.

        `first` is the index of the first sample within its request, for error messages.
        """
        answers = self._batches.submit(samples).result()
        if not (is_finite := np.isfinite(answers).reshape(len(answers), -1).all(1)).all():
            raise BadFormatError(
                f"The net overflows on sample {first + is_finite.argmin()}, whose values are too large."
            )
        return answers

    def answer_array(
        self, given: np.ndarray | list[np.ndarray], as_text: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples in `given` and their answers. Both are held until the request ends.

        `given` holds raw samples, or tensors as the source framework of an imported net takes them.
        `as_text` says that the reply will be JSON, which needs more memory than binary data.
        """
        model, tensors = self.model, None
        if isinstance(given, np.ndarray) and model.source and model.has_source_layout(given):
            self.limits.check_samples(len(given))
            # The tensors may be copied twice, to change their layout and their type.
            self.memory.hold(2 * given.size * model.trained.input.dtype.itemsize, "The input")
            if (tensors := model.as_tensors(given, None)) is not None:
                # The samples are checked now, since a bad one would fail a batch that other requests share.
                model.members[0].check(tensors, model.source.preprocessing, sample_name)
        samples = self.as_raw_samples(given, "The input") if tensors is None else tensors
        numbers_in_all, what = len(samples) * self.answer_size, f"The answers to {len(samples):,} samples"
        need = len(samples) * self.answer_bytes
        if as_text:
            need += _BYTES_AS_OBJECT * min(numbers_in_all, _NUMBERS_PER_PIECE)
        self.memory.check(need + numbers_in_all * (_BYTES_AS_TEXT if as_text else _BYTES_AS_BINARY), what)
        self.memory.begin_work(need, what)
        answers = self.compute(samples)
        return samples, answers if tensors is None else model.in_source_layout(answers)


def as_numbers(values: object, who: str) -> np.ndarray:
    """Return nested lists of numbers as an array of doubles."""
    try:
        return np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise BadFormatError(f"{who} must be numbers, in lists of equal length.") from None


def body_pieces(*parts: bytes | np.ndarray) -> Generator[bytes, None, None]:
    """Yield the pieces of a body, in which arrays stand for their JSON."""
    for part in parts:
        yield from _json_pieces(part) if isinstance(part, np.ndarray) else [part]


def _json_pieces(array: np.ndarray) -> Iterator[bytes]:
    """Yield `array` as JSON. Converting all at once would take eight times its memory, as Python floats."""
    if array.size <= _NUMBERS_PER_PIECE:
        yield json.dumps(array.tolist()).encode()
        return
    rows = _NUMBERS_PER_PIECE // array[0].size  # This is 0 if even one row must be split.
    for start in range(0, len(array), rows or 1):
        yield b", " if start else b"["
        if rows:
            yield json.dumps(array[start : start + rows].tolist())[1:-1].encode()  # Without its brackets.
        else:
            yield from _json_pieces(array[start])
    yield b"]"


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response in ASCII, which can also quote any broken Unicode that a request held."""
    return Response(json.dumps(content) + "\n", status, headers, "application/json")
