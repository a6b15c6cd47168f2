"""``POST /predict``, which takes files or rows of a table, and answers with class names or numbers.

`answer` reads all samples of a request into a `_Samples`. It then replies with JSON or, if the client asks
for that, with a file such as a mask. A small upload can decode to far more data, so each step first reserves
an estimate of its memory (see `memory`). `description` serves ``GET /predict``.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np
from python_multipart import create_form_parser
from starlette.exceptions import HTTPException
from starlette.requests import Request

from veles_lite.error import BadFormatError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.base import Batch, Reading
from veles_lite.loader.formats.files import Upload
from veles_lite.loader.formats.image_decoding import MAX_PIXELS, read_header
from veles_lite.loader.formats.options import Option, Settings, declared_options
from veles_lite.loader.formats.tables.table import rows_table
from veles_lite.prediction import Model
from veles_lite.prediction.predictor import first_that_fits
from veles_lite.serving.requests import Exchange, Limits, Reply, body_pieces
from veles_lite.sizing import Size
from veles_lite.support.remedies import Query
from veles_lite.support.text import quoted
from veles_lite.tasks import Frame
from veles_lite.tasks.base import tasks

#: A body that starts like a JSON object or list, perhaps after a byte order mark, is taken for JSON. The
#: content type cannot be relied on, because ``curl -d`` declares every body to be a form.
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{|\[\s*[\[\]{"\d-])')
_GZIP_MAGIC = b"\x1f\x8b"
#: These entries of an ``Accept`` header allow a reply in JSON.
_JSON_MEDIA_TYPES = {"application/json", "application/*", "*/*"}
#: For a net that was trained on arrays, the web page offers a form if a sample has at most this many values.
_MAX_FIELDS = 64
#: The estimated memory of one cell of a table, as a Python object.
_BYTES_PER_CELL = 80
#: The estimated memory of one value of a sample, while a format converts it.
_BYTES_PER_VALUE = 16
#: The estimated memory of one number of an answer, with its name, as Python objects and as JSON text.
_BYTES_PER_ANSWER_VALUE = 200
#: Samples go to the net in chunks whose answers take about this many bytes.
_BYTES_PER_CHUNK = 1 << 26
#: Small answers are turned into JSON together, as many as take about this many bytes.
_BYTES_PER_PIECE = 1 << 16


def description(model: Model) -> dict[str, Any]:
    """Return what a client needs in order to ask its user for a sample, and to explain the answer."""
    inputs = model.preprocessing.inputs
    table = inputs.table
    was_trained_on_table = table is inputs.reader
    takes_rows = table is not None and (was_trained_on_table or len(table.columns) <= _MAX_FIELDS)
    columns = table.columns if table is not None and takes_rows else []
    return {
        "class_names": model.class_names,
        "threshold": model.threshold,
        "takes_images": inputs.images is not None,
        "files": list(dict.fromkeys(reader.TITLE for reader in inputs.readers)),
        "columns": [
            {"name": column.name, "kind": column.kind, "categories": column.categories, "unit": column.unit}
            for column in columns
            if column.is_read
        ],
        **model.task.description(),
    }


def answer(exchange: Exchange, body: bytes) -> Reply:
    """Answer a request whose `body` is a form with files, a single file, or JSON."""
    headers, options = exchange.request.headers, _query_options()
    if not body:
        raise BadFormatError("The body is empty. Send files, as curl -F file=@cat.jpg does, or rows as JSON.")
    # Within this block, advice in error messages names the URL's parameters, and not Python keywords.
    with Query({name: name for name in options}).in_use():
        samples = _Samples(exchange, _settings_from_query(exchange.request, options))
        content_type = headers.get("content-type", "").lower()
        with samples.findings.attaching_warnings():
            if content_type.startswith("multipart/"):
                for upload in _parse_form(headers["content-type"], body, exchange.limits):
                    samples.add_file(upload)
            elif "json" not in content_type and not _JSON_START.match(body):
                samples.add_file(Upload("the body", body))
            elif _is_veles_request(content := exchange.parse_json(body)):
                return _veles_answer(exchange, content)
            else:
                samples.add_rows(content)
    exchange.limits.check_samples(len(samples.names))
    accepted = _accepted_media_types(", ".join(headers.getlist("accept")))
    if (media_type := _file_type_to_send(accepted, samples)) is not None:
        return _file_reply(exchange, samples, media_type)
    return Reply(_json_reply(exchange, samples))


class _Samples:
    """Collects the raw samples of one request. It opens no file on the server, whatever a request names."""

    def __init__(self, exchange: Exchange, settings: Settings) -> None:
        self._exchange, self._settings = exchange, settings
        self._inputs, self.task = exchange.model.preprocessing.inputs, exchange.model.task
        self._frame_for_size = functools.cache(exchange.model.frame)
        #: The totals over all files so far, which the limits apply to.
        self._total_bytes = self._total_pixels = 0
        #: What the formats have noticed while reading. Its warnings go into the reply.
        self.findings = Findings()
        self.names: list[str] = []
        self.arrays: list[np.ndarray] = []
        #: For each sample, the region of its image that the net sees. Only tasks such as masks need that.
        self.frames: list[Frame | None] = []
        #: The most bytes that it takes to turn one answer into JSON.
        self.max_answer_bytes = 0

    def add_file(self, upload: Upload) -> None:
        """Read the samples of one uploaded file."""
        exchange = self._exchange
        if upload.content.startswith(_GZIP_MAGIC):
            upload = Upload(upload.name, exchange.decompress(upload.content, upload))
        self._total_bytes += len(upload.content)
        exchange.limits.check_bytes(self._total_bytes, "What the files unpack to")
        reader = self._inputs.reader_of(upload)
        if reader is self._inputs.images:
            self._check_image_size(upload)
        need = reader.working_bytes(upload)
        with exchange.memory.working(need, f"Reading {upload}"), self._reserving_samples() as reserve:
            # A file may hold samples at their raw size, or already at the size of the net's input.
            batches = first_that_fits(
                exchange.model.preprocessings,
                lambda each: list(each.inputs.batches([upload], self._settings, self.findings, reserve)),
            )
            for batch in batches:
                self._add(batch, upload.name)

    def add_rows(self, content: object) -> None:
        """Read the samples in JSON rows, which are objects by column name.

        `content` is a single row, a list of rows, or an object with such a list under ``"rows"``.
        """
        if isinstance(content, dict) and isinstance(content.get("rows"), list):
            content = content["rows"]
        rows: list[Any] = content if isinstance(content, list) else [content]
        self._exchange.limits.check_samples(len(rows))
        if not all(isinstance(row, dict) and row for row in rows):
            raise BadFormatError(
                'The JSON must be rows by column name, as in [{"age": 31}], '
                'or {"input": [...], "codec": "list"}.'
            )
        if (reader := self._inputs.table) is None:
            raise BadFormatError(f"The JSON is a table, but the net takes samples of {self._inputs.shape}.")
        # The table gets a column for each key that any row has.
        cells = len(rows) * len(set().union(*rows))
        with (
            self._exchange.memory.working(_BYTES_PER_CELL * cells, "The rows"),
            self._reserving_samples() as reserve,
        ):
            numeric = {each.name for each in reader.columns if each.kind == "number" and not each.unit}
            table = rows_table(rows, "The request", numeric)
            reading = Reading(self._inputs.shape, self._inputs.dtype, self._settings, self.findings, reserve)
            # JSON keys have no order, so columns are matched by name even if training had no header.
            samples = dataclasses.replace(reader, has_header=True).encode(table, reading)
            self._add(Batch([f"row {row}" for row in table.rows.tolist()], samples), table.who)

    def _check_image_size(self, upload: Upload) -> None:
        """Refuse a huge image by its header, because a small file can take minutes to decode."""
        self._total_pixels += math.prod(size := read_header(upload).size)
        if self._total_pixels > MAX_PIXELS:
            raise HTTPException(413, f"The images are above the limit of {MAX_PIXELS:,} pixels in a request.")
        self._exchange.memory.check(self._bytes_to_answer(size), f"The answer for {upload}")

    def _bytes_to_answer(self, size: Size | None) -> int:
        """Estimate the memory that presenting one answer takes. `size` is that of its image, if any."""
        return self.task.working_bytes(self._frame_for_size(size)) or _BYTES_PER_ANSWER_VALUE * self.task.size

    @contextlib.contextmanager
    def _reserving_samples(self) -> Iterator[Callable[[int], None]]:
        """Yield a callback that a format calls with the number of samples, before it decodes them.

        The callback checks that number against the limit, and reserves the samples' memory until the block
        ends. This cannot be done earlier, since a file's size says little about how many samples it holds.
        """
        exchange, inputs = self._exchange, self._inputs
        sample_bytes = math.prod(inputs.shape) * (1 if inputs.dtype == np.uint8 else _BYTES_PER_VALUE)
        with contextlib.ExitStack() as held:

            def reserve(count: int) -> None:
                exchange.limits.check_samples(len(self.names) + count)
                held.enter_context(exchange.memory.working(count * sample_bytes, "The samples"))

            yield reserve

    def _add(self, batch: Batch, who: str) -> None:
        self.arrays.extend(self._exchange.as_raw_samples(batch.samples, who))
        self.names += batch.names
        self._exchange.limits.check_samples(len(self.names))
        images = batch.images if self.task.LOCATES and batch.images else [None] * len(batch.names)
        sizes = [None if image is None else read_header(image).size for image in images]
        self.frames += map(self._frame_for_size, sizes)
        self.max_answer_bytes = max([self.max_answer_bytes, *map(self._bytes_to_answer, set(sizes))])


def _json_reply(exchange: Exchange, samples: _Samples) -> Generator[bytes, None, None]:
    """Yield the reply. Answers are computed a few at a time, since they may be far larger than their JSON."""
    count = len(samples.names)
    chunk_size = min(count, max(1, _BYTES_PER_CHUNK // exchange.answer_bytes))
    piece_size = min(count, max(1, _BYTES_PER_PIECE // samples.max_answer_bytes))
    chunk_bytes = chunk_size * exchange.answer_bytes + piece_size * samples.max_answer_bytes
    yield b'{"predictions": ['
    for start in range(0, count, chunk_size):
        chunk = samples.arrays[start : start + chunk_size]
        with exchange.memory.working(chunk_bytes, "The answers"):
            yield from _json_records(samples, exchange.compute(chunk, start), start, piece_size)
    yield f'], "warnings": {json.dumps(list(dict.fromkeys(samples.findings.warnings)))}}}\n'.encode()


def _json_records(samples: _Samples, answers: np.ndarray, first: int, size: int) -> Iterator[bytes]:
    """Yield the JSON objects for `answers`, `size` at a time. They belong to the samples from `first` on."""
    for start in range(0, len(answers), size):
        records = [
            {"input": samples.names[index], **samples.task.served(answer, samples.frames[index])}
            for index, answer in enumerate(answers[start : start + size], first + start)
        ]
        if first + start:
            yield b", "
        yield json.dumps(records, default=lambda value: value.tolist())[1:-1].encode()


def _accepted_media_types(header: str) -> list[str]:
    """Return the media types of an ``Accept`` header, from the most to the least preferred.

    A higher weight, as in ``;q=0.9``, comes first. Among equal weights, wildcards come last.
    """
    weights = {}
    for entry in header.lower().split(","):
        media_type, *parameters = (part.strip() for part in entry.split(";"))
        weight = next((each.removeprefix("q=") for each in parameters if each.startswith("q=")), "1")
        with contextlib.suppress(ValueError):  # An entry whose weight is no number is ignored.
            if float(weight) > 0:
                weights[media_type] = float(weight)
    return sorted(weights, key=lambda media_type: (-weights[media_type], media_type.count("*")))


def _file_type_to_send(accepted: list[str], samples: _Samples) -> str | None:
    """Return the media type of the file that the client prefers to JSON, or None for a reply in JSON.

    A type that cannot be made for these samples is returned only if the client accepts no JSON. `_file_reply`
    then refuses it with a 406 that says why. Media types that no task writes are ignored.
    """
    file_types = {task.MEDIA_TYPE.lower(): task.MEDIA_TYPE for task in tasks() if task.SUFFIX}
    can_make_file = samples.task.SUFFIX is not None and len(samples.names) == 1
    for media_type in accepted:
        if can_make_file and file_types.get(media_type) == samples.task.MEDIA_TYPE:
            return samples.task.MEDIA_TYPE
        if media_type in _JSON_MEDIA_TYPES:
            return None
    return next((file_types[media_type] for media_type in accepted if media_type in file_types), None)


def _file_reply(exchange: Exchange, samples: _Samples, media_type: str) -> Reply:
    """Return the only sample's answer as the file that ``predict`` would write, such as a mask."""
    task = samples.task
    if task.SUFFIX is None or media_type != task.MEDIA_TYPE:
        raise HTTPException(406, f"This model's answers are no {media_type}. Ask for application/json.")
    if len(samples.names) > 1:
        raise HTTPException(406, f"Only the answer to a single sample can be given as {media_type}.")
    with exchange.memory.working(exchange.answer_bytes + samples.max_answer_bytes, "The answer"):
        content = task.file(exchange.compute(samples.arrays)[0], samples.frames[0])
        return Reply(body_pieces(content), media_type)


def _is_veles_request(content: Any) -> bool:
    """Return whether `content` is in the form that the original VELES's REST interface took."""
    return isinstance(content, dict) and (
        isinstance(content.get("input"), list) or {"input", "codec"} <= set(content)
    )


def _veles_answer(exchange: Exchange, content: dict[str, Any]) -> Reply:
    """Answer in the form of the original VELES: one sample gets one answer, and a list gets a list."""
    if (codec := content.get("codec", "list")) != "list":
        raise BadFormatError(f"The codec must be 'list', not {quoted(codec)}.")
    given = exchange.sequences_or_numbers(content["input"], "The input")
    samples, answers = exchange.answer_array(given, as_text=True)
    # If the request had one sample without a batch axis, the answer has no batch axis either.
    is_unbatched = len(given) != len(samples) or (len(samples) == 1 and np.shape(given) == samples.shape[1:])
    return Reply(body_pieces(b'{"result": ', np.asarray(answers[0] if is_unbatched else answers), b"}\n"))


def _query_options() -> dict[str, Option]:
    """Return the formats' options that a URL may set, such as ``header``."""
    return {name: option for name, option in declared_options().items() if option.for_inputs}


def _settings_from_query(request: Request, options: Mapping[str, Option]) -> Settings:
    """Return the reading options that the query of `request` sets."""
    given: dict[str, Any] = {}
    for name in request.query_params:
        if name not in options:
            raise BadFormatError(f"The query may set {', '.join(options)}, but not {quoted(name)}.")
        option = options[name]
        parse = _parse_bool if option.parse is bool else option.parse
        try:
            values = list(map(parse, request.query_params.getlist(name)))
        except ValueError as error:
            raise BadFormatError(f"{name} in the query: {error}.") from None
        given[name] = values if option.repeats or option.count else values[-1]
    return Settings(given)


def _parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"must be true or false, not {quoted(text)}")
    return text.lower() == "true"


def _parse_form(content_type: str, body: bytes, limits: Limits) -> list[Upload]:
    """Return the files of a multipart form."""
    uploads: list[Upload] = []
    is_complete = False

    def on_end() -> None:
        nonlocal is_complete
        is_complete = True

    def on_file(file: Any) -> None:
        uploads.append(Upload(file.file_name.decode(errors="replace"), file.file_object.getvalue()))
        limits.check_samples(len(uploads))

    def on_field(field: Any) -> None:
        name = field.field_name.decode(errors="replace")
        raise BadFormatError(
            f"The field {quoted(name)} is text, and no file. With curl, put @ before the path."
        )

    try:
        headers = {"Content-Type": content_type.encode("latin-1")}
        # The limit is the body's size, so that the parser writes no upload to a temporary file.
        parser = create_form_parser(headers, on_field, on_file, config={"MAX_MEMORY_FILE_SIZE": len(body)})
        parser.on_end = on_end
        parser.write(body)
    except BadFormatError:
        raise
    except ValueError as error:
        raise BadFormatError(f"The form cannot be read: {error}.") from None
    if not is_complete:
        raise BadFormatError("The form is cut short.")
    return uploads
