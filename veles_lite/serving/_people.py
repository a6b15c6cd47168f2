"""``POST /predict``: files and rows as people have them, answered with names."""

from __future__ import annotations

import base64
import dataclasses
import math
import re
from typing import Any

import numpy as np
from python_multipart import create_form_parser
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from veles_lite.error import BadFormatError
from veles_lite.loader._findings import Findings, quoted
from veles_lite.loader.formats.base import Reading
from veles_lite.loader.formats.decoding import MOST_PIXELS, read_header
from veles_lite.loader.formats.files import Upload
from veles_lite.loader.formats.options import Settings, declared_options
from veles_lite.loader.formats.tables.frames import rows_table
from veles_lite.prediction import Model
from veles_lite.prediction._masks import Size, as_png, class_colours, css_colours, mask_of, palette_png
from veles_lite.prediction._results import results_of
from veles_lite.serving._requests import (
    Limits,
    Question,
    checked,
    json_response,
    parsed,
    sequences_or_numbers,
)

_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\{|\[\s*[\[\]{"\d-])')
_GZIP = b"\x1f\x8b"
#: A net that learnt from arrays of so few numbers is asked for them by place.
_MOST_FIELDS = 64


def description(model: Model) -> dict[str, Any]:
    """What a client needs to ask its user for a sample, and to explain the answer."""
    preprocessing, inputs = model._preprocessing, model._preprocessing._inputs
    table = inputs.table
    takes_rows = table is not None and (table is inputs.reader or len(table.columns) <= _MOST_FIELDS)
    columns = table.columns if table is not None and takes_rows else []
    colours = class_colours((model.class_names or ()) if preprocessing.targets == "masks" else ())
    colours[:1] = 127  # The background, which stays clear.
    return {
        "class_names": model.class_names,
        "value_names": [] if model.class_names else inputs.reader.value_names,
        "threshold": model.threshold,
        "takes_pictures": inputs.pictures is not None,
        "columns": [
            {"name": column.name, "kind": column.kind, "categories": column.categories, "unit": column.unit}
            for column in columns
            if column.is_read
        ],
        "mask_colours": css_colours(colours),
    }


def question(request: Request, body: bytes, model: Model, limits: Limits) -> Question:
    reading = _Reading(model, limits, _settings(request))
    kind = request.headers.get("content-type", "").lower()
    if not body:
        raise BadFormatError("The body is empty. Send files, as curl -F file=@cat.jpg does, or rows as JSON.")
    with reading.findings.explaining():
        if kind.startswith("multipart/"):
            for upload in _uploads(request.headers["content-type"], body, limits):
                reading.add_file(upload)
        elif "json" not in kind and not _JSON.match(body):  # curl -d calls anything a form.
            reading.add_file(Upload("the body", body))
        elif _is_veles(asked := parsed(body)):
            return _veles_question(asked, model, limits)
        else:
            reading.add_rows(asked)
    limits.check_samples(len(reading.names))
    if len({part.shape[1:] for part in reading.parts}) > 1:
        raise BadFormatError("Some samples are cropped already, and some not. Send them separately.")
    wants_png = request.headers.get("accept") == "image/png"
    if wants_png and not (model._preprocessing.targets == "masks" and len(reading.names) == 1):
        raise HTTPException(406, "Only the mask of a single picture can be given as image/png.")
    return Question(np.concatenate(reading.parts), reading.mask if wants_png else reading.predictions)


class _Reading:
    """The samples of one request. It opens no file, whatever a request names."""

    def __init__(self, model: Model, limits: Limits, settings: Settings) -> None:
        self._model, self._limits, self._settings = model, limits, settings
        self._preprocessing, inputs = model._preprocessing, model._preprocessing._inputs
        self._inputs, self._pixels, self._bytes = inputs, 0, 0
        self.findings, self.names, self.parts = Findings(), list[str](), list[np.ndarray]()
        #: Of the samples that are pictures, by their places.
        self._sizes: dict[int, Size] = {}

    def add_file(self, upload: Upload) -> None:
        if upload.content.startswith(_GZIP):
            upload = Upload(upload.name, self._limits.unpacked(upload.content, upload))
        self._bytes += len(upload.content)
        self._limits.check_bytes(self._bytes, "What the files unpack to")
        if self._inputs.reader_of(upload) is self._inputs.pictures:
            self._admit_picture(upload)
        for batch in self._inputs.batches([upload], self._settings, self.findings, self._admit):
            self._add(batch.samples, upload.name, batch.names)

    def add_rows(self, asked: Any) -> None:
        rows = asked["rows"] if isinstance(asked, dict) and isinstance(asked.get("rows"), list) else asked
        rows = rows if isinstance(rows, list) else [rows]
        self._limits.check_samples(len(rows))
        if not all(isinstance(row, dict) and row for row in rows):
            raise BadFormatError(
                'The JSON must be rows by column name, as in [{"age": 31}], '
                'or {"input": [...], "codec": "list"}.'
            )
        if (reader := self._inputs.table) is None:
            raise BadFormatError(f"The JSON is a table, but the net takes samples of {self._inputs.shape}.")
        table = rows_table(rows, "The request")
        reading = Reading(self._inputs.shape, self._inputs.dtype, self._settings, self.findings, self._admit)
        # The keys of an object have no order, so they are names even if the training table had none.
        samples = dataclasses.replace(reader, has_header=True).encode(table, reading)
        self._add(samples, table.who, [f"row {row}" for row in table.rows.tolist()])

    def predictions(self, answers: np.ndarray) -> Response:
        records = list(results_of(self.names, answers, self._preprocessing).records())
        if self._preprocessing.targets == "masks":
            colours = class_colours(self._model.class_names or range(answers.shape[-1]))
            for index, record in enumerate(records):
                mask = mask_of(answers[index], self._sizes.get(index), self._preprocessing)
                record["mask"] = base64.b64encode(palette_png(mask, colours)).decode()
        return json_response({"predictions": records, "warnings": self.findings.doubts})

    def mask(self, answers: np.ndarray) -> Response:
        mask = mask_of(answers[0], self._sizes.get(0), self._preprocessing)
        return Response(as_png(mask, self._preprocessing), media_type="image/png")

    def _admit_picture(self, upload: Upload) -> None:
        self._sizes[len(self.names)] = size = read_header(upload).size
        self._pixels += math.prod(size)
        if self._pixels > MOST_PIXELS:
            raise HTTPException(
                413, f"The pictures are above the limit of {MOST_PIXELS:,} pixels in a request."
            )

    def _admit(self, count: int) -> None:
        self._limits.check_samples(len(self.names) + count)

    def _add(self, given: np.ndarray, who: str, names: list[str]) -> None:
        self.parts.append(checked(given, who, self._model, self._limits))
        self.names += names
        self._limits.check_samples(len(self.names))


def _is_veles(asked: Any) -> bool:
    return isinstance(asked, dict) and (
        isinstance(asked.get("input"), list) or {"input", "codec"} <= set(asked)
    )


def _veles_question(asked: dict[str, Any], model: Model, limits: Limits) -> Question:
    """One sample gets one answer, and a list of samples a list."""
    if (codec := asked.get("codec", "list")) != "list":
        raise BadFormatError(f"The codec must be 'list', not {quoted(codec)}.")
    given = sequences_or_numbers(asked["input"], "The input", model)
    samples = checked(given, "The input", model, limits)
    is_lone = len(given) != len(samples) or (len(samples) == 1 and given.shape == samples.shape[1:])

    def reply(answers: np.ndarray) -> Response:
        answers = model._in_layout_of(given, answers)
        return json_response({"result": (answers[0] if is_lone else answers).tolist()})

    return Question(samples, reply)


def _settings(request: Request) -> Settings:
    known = {name: option for name, option in declared_options().items() if option.for_inputs}
    given: dict[str, Any] = {}
    for name, text in request.query_params.items():
        if name not in known:
            raise BadFormatError(f"The query may set {', '.join(known)}, but not {quoted(name)}.")
        try:
            parse = known[name].parse
            given[name] = (
                {"true": True, "false": False}.get(text.lower(), text) if parse is bool else parse(text)
            )
        except ValueError as error:
            raise BadFormatError(f"{name} in the query: {error}.") from None
    return Settings(given)


def _uploads(content_type: str, body: bytes, limits: Limits) -> list[Upload]:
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
