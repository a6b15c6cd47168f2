"""``POST /predict``, which takes files or rows of a table, and answers with class names or numbers."""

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
from veles_lite.serving.requests import Exchange, Limits, Reply, reply_of
from veles_lite.sizing import Size
from veles_lite.support.remedies import Query
from veles_lite.support.text import quoted
from veles_lite.tasks import Frame
from veles_lite.tasks.base import tasks

#: A body that starts like this is JSON, whatever its content type says.
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\{|\[\s*[\[\]{"\d-])')
_GZIP = b"\x1f\x8b"
#: The page offers a field for each number of a net that learnt from arrays, if it takes at most this many.
_MAX_FIELDS = 64
#: These are the bytes of a table's cell in Python, and of a sample's value while a format makes it.
_BYTES_PER_CELL, _BYTES_PER_VALUE = 80, 16
#: One number of an answer takes this many bytes as a Python object with its name, and then as text.
_BYTES_IN_A_RECORD = 200
#: About this many bytes are reserved for the answers that are computed at a time.
_BYTES_OF_ANSWERS = 1 << 26


def description(model: Model) -> dict[str, Any]:
    """Return what a client needs in order to ask its user for a sample, and to explain the answer."""
    inputs = model.preprocessing.inputs
    table = inputs.table
    takes_rows = table is not None and (table is inputs.reader or len(table.columns) <= _MAX_FIELDS)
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
    headers, known = exchange.request.headers, _query_options()
    if not body:
        raise BadFormatError("The body is empty. Send files, as curl -F file=@cat.jpg does, or rows as JSON.")
    with Query({name: name for name in known}).in_use():
        samples = _Samples(exchange, _settings(exchange.request, known))
        kind = headers.get("content-type", "").lower()
        with samples.findings.explaining():
            if kind.startswith("multipart/"):
                for upload in _uploads(headers["content-type"], body, exchange.limits):
                    samples.add_file(upload)
            elif "json" not in kind and not _JSON.match(body):  # curl -d calls anything a form.
                samples.add_file(Upload("the body", body))
            elif _is_veles(asked := exchange.parsed(body)):
                return _veles_answer(exchange, asked)
            else:
                samples.add_rows(asked)
    exchange.limits.check_samples(len(samples.names))
    if (wanted := headers.get("accept")) in {task.MEDIA_TYPE for task in tasks() if task.SUFFIX}:
        return _file(exchange, samples, wanted)
    return Reply(_predictions(exchange, samples))


class _Samples:
    """The raw samples of one request. No file is opened for them, whatever a request names."""

    def __init__(self, exchange: Exchange, settings: Settings) -> None:
        self._exchange, self._settings = exchange, settings
        self._inputs, self._bytes, self._pixels = exchange.model.preprocessing.inputs, 0, 0
        self.findings, self.names, self.arrays = Findings(), list[str](), list[np.ndarray]()
        self.task, self._frame = exchange.model.task, functools.cache(exchange.model.frame)
        #: Where each sample lies in the image that it was made of, if the task asks.
        self.frames: list[Frame | None] = []
        #: The most bytes that it takes to turn one answer into JSON.
        self.max_answer_bytes = 0

    def add_file(self, upload: Upload) -> None:
        """Read the samples of one uploaded file."""
        exchange = self._exchange
        if upload.content.startswith(_GZIP):
            upload = Upload(upload.name, exchange.unpacked(upload.content, upload))
        self._bytes += len(upload.content)
        exchange.limits.check_bytes(self._bytes, "What the files unpack to")
        reader = self._inputs.reader_of(upload)
        if reader is self._inputs.images:
            self._admit_image(upload)
        need = reader.working_bytes(upload)
        with exchange.memory.working(need, f"Reading {upload}"), self._admitting() as admit:
            batches = first_that_fits(
                exchange.model.preprocessings,
                lambda each: list(each.inputs.batches([upload], self._settings, self.findings, admit)),
            )
            for batch in batches:
                self._add(batch, upload.name)

    def add_rows(self, asked: object) -> None:
        """Read the samples in JSON rows, which are objects by column name."""
        rows = asked["rows"] if isinstance(asked, dict) and isinstance(asked.get("rows"), list) else asked
        rows = rows if isinstance(rows, list) else [rows]
        self._exchange.limits.check_samples(len(rows))
        if not all(isinstance(row, dict) and row for row in rows):
            raise BadFormatError(
                'The JSON must be rows by column name, as in [{"age": 31}], '
                'or {"input": [...], "codec": "list"}.'
            )
        if (reader := self._inputs.table) is None:
            raise BadFormatError(f"The JSON is a table, but the net takes samples of {self._inputs.shape}.")
        # Rows with different keys make a table of every key for every row.
        cells = len(rows) * len(set().union(*rows))
        with self._exchange.memory.working(_BYTES_PER_CELL * cells, "The rows"), self._admitting() as admit:
            table = rows_table(rows, "The request")
            reading = Reading(self._inputs.shape, self._inputs.dtype, self._settings, self.findings, admit)
            # The keys of an object have no order, so they are names even if the training table had none.
            samples = dataclasses.replace(reader, has_header=True).encode(table, reading)
            self._add(Batch([f"row {row}" for row in table.rows.tolist()], samples), table.who)

    def _admit_image(self, upload: Upload) -> None:
        """Judge an image by its header, since a few bytes can stand for minutes of decoding."""
        self._pixels += math.prod(size := read_header(upload).size)
        if self._pixels > MAX_PIXELS:
            raise HTTPException(413, f"The images are above the limit of {MAX_PIXELS:,} pixels in a request.")
        self._exchange.memory.check(self._bytes_to_answer(size), f"The answer for {upload}")

    def _bytes_to_answer(self, size: Size | None) -> int:
        return self.task.working_bytes(self._frame(size)) or _BYTES_IN_A_RECORD * self.task.size

    @contextlib.contextmanager
    def _admitting(self) -> Iterator[Callable[[int], None]]:
        """Yield the function that a format calls with the number of samples, before it makes them.

        Samples may take far more memory than their file.
        """
        exchange, inputs = self._exchange, self._inputs
        size = math.prod(inputs.shape) * (1 if inputs.dtype == np.uint8 else _BYTES_PER_VALUE)
        with contextlib.ExitStack() as held:

            def admit(count: int) -> None:
                exchange.limits.check_samples(len(self.names) + count)
                held.enter_context(exchange.memory.working(count * size, "The samples"))

            yield admit

    def _add(self, batch: Batch, who: str) -> None:
        self.arrays.extend(self._exchange.checked(batch.samples, who))
        self.names += batch.names
        self._exchange.limits.check_samples(len(self.names))
        for image in batch.images or [None] * len(batch.names):
            size = read_header(image).size if image is not None and self.task.LOCATES else None
            self.frames.append(self._frame(size))
            self.max_answer_bytes = max(self.max_answer_bytes, self._bytes_to_answer(size))


def _predictions(exchange: Exchange, samples: _Samples) -> Generator[bytes, None, None]:
    """Yield the reply. Answers are computed a few at a time, since they may be far larger than their JSON."""
    count = len(samples.names)
    step = min(count, max(1, _BYTES_OF_ANSWERS // exchange.answer_bytes))
    yield b'{"predictions": ['
    for start in range(0, count, step):
        with exchange.memory.working(step * exchange.answer_bytes + samples.max_answer_bytes, "The answers"):
            yield from _records(samples, exchange.compute(samples.arrays[start : start + step], start), start)
    yield f'], "warnings": {json.dumps(list(dict.fromkeys(samples.findings.doubts)))}}}\n'.encode()


def _records(samples: _Samples, answers: np.ndarray, first: int) -> Iterator[bytes]:
    for index, answer in enumerate(answers, first):
        record = {"input": samples.names[index], **samples.task.served(answer, samples.frames[index])}
        if index:
            yield b", "
        yield json.dumps(record, default=lambda value: value.tolist()).encode()


def _file(exchange: Exchange, samples: _Samples, media_type: str) -> Reply:
    """Return the only sample's answer as the file that ``predict`` would write, such as a mask."""
    task = samples.task
    if task.SUFFIX is None or media_type != task.MEDIA_TYPE:
        raise HTTPException(406, f"This model's answers are no {media_type}. Ask for application/json.")
    if len(samples.names) > 1:
        raise HTTPException(406, f"Only the answer to a single sample can be given as {media_type}.")
    with exchange.memory.working(exchange.answer_bytes + samples.max_answer_bytes, "The answer"):
        return Reply(reply_of(task.file(exchange.compute(samples.arrays)[0], samples.frames[0])), media_type)


def _is_veles(asked: Any) -> bool:
    """Return whether `asked` is in the form that the original VELES's REST interface took."""
    return isinstance(asked, dict) and (
        isinstance(asked.get("input"), list) or {"input", "codec"} <= set(asked)
    )


def _veles_answer(exchange: Exchange, asked: dict[str, Any]) -> Reply:
    """Answer in the form of the original VELES: one sample gets one answer, and a list gets a list."""
    if (codec := asked.get("codec", "list")) != "list":
        raise BadFormatError(f"The codec must be 'list', not {quoted(codec)}.")
    given = exchange.sequences_or_numbers(asked["input"], "The input")
    samples, answers = exchange.tensors(given, as_text=True)
    is_lone = len(given) != len(samples) or (len(samples) == 1 and np.shape(given) == samples.shape[1:])
    return Reply(reply_of(b'{"result": ', np.asarray(answers[0] if is_lone else answers), b"}\n"))


def _query_options() -> dict[str, Option]:
    return {name: option for name, option in declared_options().items() if option.for_inputs}


def _settings(request: Request, known: Mapping[str, Option]) -> Settings:
    """Return the reading options that the query of `request` sets."""
    given: dict[str, Any] = {}
    for name in request.query_params:
        if name not in known:
            raise BadFormatError(f"The query may set {', '.join(known)}, but not {quoted(name)}.")
        option = known[name]
        parse = _truth if option.parse is bool else option.parse
        try:
            values = list(map(parse, request.query_params.getlist(name)))
        except ValueError as error:
            raise BadFormatError(f"{name} in the query: {error}.") from None
        given[name] = values if option.repeats or option.count else values[-1]
    return Settings(given)


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"must be true or false, not {quoted(text)}")
    return text.lower() == "true"


def _uploads(content_type: str, body: bytes, limits: Limits) -> list[Upload]:
    """Return the files of a multipart form."""
    uploads, ends = list[Upload](), list[bool]()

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
        parser = create_form_parser(headers, on_field, on_file, config={"MAX_MEMORY_FILE_SIZE": len(body)})
        parser.on_end = lambda: ends.append(True)
        parser.write(body)
    except BadFormatError:
        raise
    except ValueError as error:
        raise BadFormatError(f"The form cannot be read: {error}.") from None
    if not ends:
        raise BadFormatError("The form is cut short.")
    return uploads
