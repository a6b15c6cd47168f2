"""``POST /predict``: files and rows as people have them, answered with names."""

from __future__ import annotations

import base64
import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from python_multipart import create_form_parser
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from veles_lite.error import BadFormatError
from veles_lite.loader._findings import Findings, quoted
from veles_lite.loader._inputs import Inputs
from veles_lite.loader.formats.arrays import uploaded_npy
from veles_lite.loader.formats.decoding import MOST_PIXELS, Upload, is_picture, read_header
from veles_lite.loader.formats.options import Options
from veles_lite.loader.formats.tables import TABLE_SUFFIXES
from veles_lite.loader.formats.tables.frames import rows_table
from veles_lite.loader.formats.tables.further import further_sheet, predicted_columns
from veles_lite.loader.formats.tables.schema import columns_of
from veles_lite.loader.formats.tables.table import Table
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
_GZIP, _NPY = b"\x1f\x8b", b"\x93NUMPY"
_DIALECT = ("header", "decimal", "encoding", "date_format")
#: A net that learnt from arrays of so few numbers is asked for them by place.
_MOST_FIELDS = 64


def description(model: Model) -> dict[str, Any]:
    """What a client needs to ask its user for a sample, and to explain the answer."""
    preprocessing, inputs = model._preprocessing, model._preprocessing._inputs
    takes_rows = inputs.reader["kind"] == "table" or (
        len(inputs.shape) == 1 and inputs.shape[0] <= _MOST_FIELDS
    )
    columns = columns_of(inputs.table_reader("")) if takes_rows else []
    colours = class_colours((model.class_names or ()) if preprocessing.targets == "masks" else ())
    colours[:1] = 127  # The background, which stays clear.
    return {
        "class_names": model.class_names,
        "value_names": [] if model.class_names else predicted_columns(inputs.table or {}),
        "threshold": model.threshold,
        "takes_pictures": inputs.takes_pictures,
        "columns": [
            {"name": column.name, "kind": column.kind, "categories": column.categories, "unit": column.unit}
            for column in columns
            if column.is_read
        ],
        "mask_colours": css_colours(colours),
    }


def question(request: Request, body: bytes, model: Model, limits: Limits) -> Question:
    reading = _Reading(model, limits, _options(request))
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

    def __init__(self, model: Model, limits: Limits, options: Options) -> None:
        self._model, self._limits, self._options = model, limits, options
        self._preprocessing, inputs = model._preprocessing, model._preprocessing._inputs
        if inputs.reader["kind"] == "images":  # Its tables would be lists of paths.
            inputs = dataclasses.replace(inputs, reader={**inputs.reader, "table": None})
        self._inputs, self._pixels, self._bytes = inputs, 0, 0
        self.findings, self.names, self.parts = Findings(), list[str](), list[np.ndarray]()
        #: Of the samples that are pictures, by their places.
        self._sizes: dict[int, Size] = {}

    def add_file(self, upload: Upload) -> None:
        if upload.content.startswith(_GZIP):
            upload = Upload(upload.name, self._limits.unpacked(upload.content, upload))
        self._bytes += len(upload.content)
        self._limits.check_bytes(self._bytes, "What the files unpack to")
        is_table = upload.name.lower().endswith(TABLE_SUFFIXES)
        if upload.content.startswith(_NPY):
            self._add(uploaded_npy(upload), upload.name, lambda index: f"{upload}[{index}]")
        elif is_picture(upload.name) or (self._inputs.takes_pictures and not is_table):
            self._add_picture(upload)
        else:
            table = further_sheet(upload, self._inputs.table_reader(upload), self._options, self.findings)
            self._add_table(table, self._inputs, f"{upload}:")

    def add_rows(self, asked: Any) -> None:
        rows = asked["rows"] if isinstance(asked, dict) and isinstance(asked.get("rows"), list) else asked
        rows = rows if isinstance(rows, list) else [rows]
        self._limits.check_samples(len(rows))
        if not all(isinstance(row, dict) and row for row in rows):
            raise BadFormatError(
                'The JSON must be rows by column name, as in [{"age": 31}], '
                'or {"input": [...], "codec": "list"}.'
            )
        # The keys of an object have no order, so they are names even if the training table had none.
        reader = {**self._inputs.table_reader("The JSON"), "kind": "table", "has_header": True}
        self._add_table(
            rows_table(rows, "The request"), dataclasses.replace(self._inputs, reader=reader), "row "
        )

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

    def _add_picture(self, upload: Upload) -> None:
        self._sizes[len(self.names)] = size = read_header(upload).size
        self._pixels += math.prod(size)
        if self._pixels > MOST_PIXELS:
            raise HTTPException(
                413, f"The pictures are above the limit of {MOST_PIXELS:,} pixels in a request."
            )
        self._add(self._inputs.decode([upload], self.findings)[0], upload.name, lambda _: upload.name)

    def _add_table(self, table: Table, inputs: Inputs, prefix: str) -> None:
        self._limits.check_samples(len(self.names) + len(table))  # Before categories become many numbers.
        samples = inputs.from_table(table, self._options, self.findings)
        self._add(samples, table.who, lambda index: f"{prefix}{table.rows[index]}")

    def _add(self, given: np.ndarray, who: str, name_of: Callable[[int], str]) -> None:
        self.parts.append(samples := checked(given, who, self._model, self._limits))
        self.names += map(name_of, range(len(samples)))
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


def _options(request: Request) -> Options:
    given: dict[str, Any] = dict(request.query_params)
    for name in given.keys() - _DIALECT:
        raise BadFormatError(f"The query may set {', '.join(_DIALECT)}, but not {quoted(name)}.")
    if "header" in given:
        given["header"] = {"true": True, "false": False}.get(given["header"].lower(), given["header"])
    return Options(**given)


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
