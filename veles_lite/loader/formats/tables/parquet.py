"""Reads Parquet files, with pyarrow."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.error import LoaderError
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.tables.cells import normalise_text
from veles_lite.loader.formats.tables.parsing import Budget, Request, reporting_damage, require_within_limit
from veles_lite.loader.formats.tables.table import ColumnFault, Table, refuse_duplicate_names
from veles_lite.loader.formats.tables.text_column import SEPARATOR, TextColumn
from veles_lite.support.extras import import_extra
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import counted, quoted

if TYPE_CHECKING:
    import pyarrow
    from pyarrow.parquet import FileMetaData

#: While a table is read, a cell takes about `_CELL_BYTES`, and text `_TEXT_EXPANSION` times its own size.
_CELL_BYTES, _TEXT_EXPANSION = 160, 8


def read(file: File, request: Request) -> Table:
    """Read a Parquet file column by column, checking its sizes before anything is decompressed."""
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading a Parquet file")
    with reporting_damage(file, "Parquet file"), file.open("rb") as stream:
        metadata = parquet.read_metadata(stream)
    if not (metadata.num_rows and metadata.num_columns):
        raise LoaderError(f"{file} is empty.")
    request.admit(metadata.num_rows)
    with reporting_damage(file, "Parquet file"), file.open("rb") as stream:
        count, size = _sizes(metadata)
        require_within_limit(max(2 * count, size), file)
        schema = metadata.schema.to_arrow_schema()
        refuse_duplicate_names(map(normalise_text, schema.names), file)
        # Dictionary encoding keeps repeated text small until its expanded size has been checked.
        leaves = [metadata.schema.column(position).path for position in range(metadata.num_columns)]
        reader = parquet.ParquetFile(stream, metadata=metadata, read_dictionary=leaves)
        # Pandas saves its index as the last columns. They move to the front, as in a CSV file.
        index = [
            name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if name in schema.names
        ]
        budget = Budget(file, lambda upload: working_bytes(upload) // _TEXT_EXPANSION)
        columns, faults = dict[str, TextColumn | np.ndarray](), {}
        for name in dict.fromkeys([*index, *schema.names]):
            kind, title = schema.field(name).type, normalise_text(name)
            if _is_readable(kind):
                chunks = reader.read([name], use_threads=False)[name].chunks
                columns[title] = _stored_column([chunk for chunk in chunks if len(chunk)], budget)
                continue
            columns[title] = np.full(metadata.num_rows, np.nan)
            advice = remedy("Set {}.", keyword("ignore_columns", [title]), otherwise="Remove it.")
            faults[title] = ColumnFault(
                None, f"The column {quoted(title)} of {file} holds {kind}, which is not read. {advice}"
            )
    request.findings.add_fact(f"{file.name} declares {counted(len(columns), 'column')}.")
    return Table(
        str(file),
        columns,
        np.arange(metadata.num_rows),
        has_header=True,
        untitled=frozenset(name for name in index if name.startswith("__index_level_")),
        categorical=frozenset(
            normalise_text(field.name) for field in schema if hasattr(field.type, "index_type")
        ),
        faults=faults,
    )


def working_bytes(upload: Upload) -> int:
    """Estimate the memory for reading `upload`, from its metadata."""
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading a Parquet file")
    with reporting_damage(upload, "Parquet file"):
        count, size = _sizes(parquet.read_metadata(upload.open()))
    return _CELL_BYTES * count + _TEXT_EXPANSION * size


def _sizes(metadata: FileMetaData) -> tuple[int, int]:
    """Return the number of values in a file, and its decompressed size in bytes."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    count = max(metadata.num_rows * metadata.num_columns, sum(chunk.num_values for chunk in chunks))
    return count, sum(chunk.total_uncompressed_size for chunk in chunks)


def _is_readable(kind: pyarrow.DataType) -> bool:
    """Return whether a column of this type can be read. A list of strings can, and holds tags."""
    from pyarrow import types

    is_list = types.is_list(kind) or types.is_large_list(kind)
    kind = kind.value_type if is_list or types.is_dictionary(kind) else kind
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return True
    return not is_list and (types.is_primitive(kind) or types.is_decimal(kind))


def _stored_column(chunks: list[pyarrow.Array], budget: Budget) -> TextColumn | np.ndarray:
    """Return a column as `Table.columns` holds it: an array of numbers, or text."""
    import pyarrow
    from pyarrow import types

    if types.is_integer(kind := chunks[0].type) or types.is_floating(kind) or types.is_decimal(kind):
        column = pyarrow.chunked_array(chunks)
        is_exact = types.is_integer(kind) and not column.null_count
        return (column if is_exact else column.cast("float64", safe=False)).to_numpy()
    return TextColumn.of(text for chunk in chunks for text in _texts(chunk, budget))


def _texts(chunk: pyarrow.Array, budget: Budget) -> list[str]:
    """Return each value as text, with the items of a list joined by bars."""
    from pyarrow import types

    if types.is_list(chunk.type) or types.is_large_list(chunk.type):
        tags, ends = _texts(chunk.values, budget), chunk.offsets.to_pylist()
        return ["|".join(tags[start:end]) for start, end in itertools.pairwise(ends)]
    if types.is_dictionary(chunk.type):
        distinct = [*_texts(chunk.dictionary, budget), ""]
        texts = [distinct[-1 if index is None else index] for index in chunk.indices.to_pylist()]
    else:
        texts = [(text or "").replace(SEPARATOR, " ") for text in chunk.cast("large_string").to_pylist()]
    budget.spend(sum(map(len, texts)))
    return texts
