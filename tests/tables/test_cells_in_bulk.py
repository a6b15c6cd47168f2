"""What NumPy does with many cells at once equals what `csv`, `float` and a dict do with each."""

import csv
import io
import random

import numpy as np
import pytest

from veles_lite.error import LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.tables import cells, records, text_column
from veles_lite.loader.formats.tables import table as table_module
from veles_lite.loader.formats.tables.files import read_table
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.loader.formats.tables.parsing import Request
from veles_lite.loader.formats.tables.plain_numbers import plain_numbers
from veles_lite.loader.formats.tables.text_column import Grid, TextColumn


def read(path, text):
    path.write_bytes(text.encode())
    return read_table(path, Request(TableOptions(), findings := Findings())), findings.facts


@pytest.mark.parametrize("form", ["{:.0f}", "{:.4f}", "{:+.12f}", "{!r}", "{:.18e}", "{:12.3f} ", "{:.3E}"])
@pytest.mark.parametrize("decimal", ".,")
def test_numbers_are_those_of_float_to_the_bit(form, decimal):
    random = np.random.default_rng(0)
    texts = list(
        map(form.format, (random.normal(size=20_000) * 10.0 ** random.integers(-4, 5, 20_000)).tolist())
    )
    values = plain_numbers(TextColumn.of(text.replace(".", decimal) for text in texts), decimal)
    is_parsed = np.isfinite(values)
    assert values[is_parsed].tobytes() == np.array(list(map(float, texts)))[is_parsed].tobytes()
    assert is_parsed.mean() > 0.99 or np.finfo(np.longdouble).nmant < 63


def test_a_cell_that_is_no_plain_number_is_left_to_the_full_parser():
    choose = random.Random(0).choices
    texts = ["".join(choose("0019..,+-eE x", k=length)) for length in choose(range(9), k=20_000)]
    texts += ["".join(choose("0123456789", k=length)) + ".5" for length in range(15, 70)]
    texts += [
        "9007199254740993",
        "18446744073709551617",
        "0." + "0" * 26 + "1",
        "1e400",
        "1e-400",
        "1e" + "9" * 25,
    ]
    texts += ["9007199254740993.001", "1.000000000000000111", "1" * 257]
    values = plain_numbers(TextColumn.of(texts), ".")
    parsed = [(text, value) for text, value in zip(texts, values, strict=True) if np.isfinite(value)]
    assert len(parsed) > 1500
    assert [text for text, value in parsed if cells.number(text.strip(), ".") != value] == []


def test_equal_texts_get_equal_codes_in_the_order_of_their_first_appearance():
    words = ["", "é", " é\xa0", "\ud800", *(f"{'long' * (n % 20)}{n}" for n in range(3000))]
    texts = random.Random(0).choices(words, k=40_000)
    distinct, codes = TextColumn.of(texts).factorize()
    stripped = [text.strip(cells.WHITESPACE) for text in texts]
    assert distinct == list(dict.fromkeys(stripped)) and [distinct[code] for code in codes] == stripped


@pytest.mark.parametrize("delimiter", ", \t")
def test_a_block_is_cut_as_the_csv_module_cuts_it_or_not_at_all(delimiter):
    chance, blocks = random.Random(0), 0
    pieces = ["a", "1", "é", '"b"', '""', '"', " ", f'"{delimiter}"', delimiter, "\n", "\r"]
    for _ in range(3000):
        rows = [
            [
                "".join(
                    chance.choices(
                        pieces, [9, 9, 3, 5, 2, 1, 1, 3, 1, 1, 1], k=chance.choice([0, 1, 1, 1, 2])
                    )
                )
                for _ in "ab"
            ]
            for _ in "ab"
        ]
        text = chance.choice(["\n", "\r\n", "\r"]).join(map(delimiter.join, rows))
        if block := records.Records(None, records.Lines(text.encode()), delimiter).take_block(2):
            grid, blocks = Grid(2, size=0), blocks + 1
            grid.add(block.data, block.limits)
            expected = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            found = zip(*(column.texts() for column in grid.columns()), strict=True)
            assert list(map(list, found)) == [[cell.strip() for cell in row] for row in expected], text
    assert blocks > 300


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_unusual_rows_between_blocks_are_read_and_numbered_rightly(tmp_path, monkeypatch, end):
    monkeypatch.setattr(records, "_BLOCK_BYTES", 200)
    lines = ["n,town", *(f'{n},"A, ""{n % 3}"""' for n in range(2, 1001))]
    unusual = {300: "", 400: " , ", 500: "n,town", 600: "# a remark", 700: f'700,"two{end}lines"', 800: ",B"}
    for row, line in unusual.items():
        lines[row - 1] = line
    table, facts = read(tmp_path / "towns.csv", end.join(lines))
    rows = [row for row in range(2, 1001) if row not in (300, 400, 500, 600)]
    assert table.rows.tolist() == rows and "2 comment" in facts[-1]
    np.testing.assert_array_equal(table.numbers("n"), [np.nan if row == 800 else row for row in rows])
    towns = {700: f"two{end}lines", 800: "B"}
    assert table.texts("town") == [towns.get(row, f'A, "{row % 3}"') for row in rows]
    for line, message in (("1,a,b", "row 900: 3 cells"), ('1,"a', "row 900: a quotation mark")):
        lines[899] = line
        with pytest.raises(LoaderError, match=message):
            read(tmp_path / "towns.csv", end.join(lines))


def test_long_columns_are_parsed_in_threads_and_chunks_like_short_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(text_column, "_CHUNK_CELLS", 100)
    monkeypatch.setattr(table_module, "_MIN_ROWS_FOR_THREADS", 100)
    lines = ["a\tb", *(f"{n}\t{-n}" for n in range(2, 1001))]
    lines[749] = "NA\t1,200"
    table, _ = read(tmp_path / "long.tsv", "\n".join(lines))
    with pytest.raises(LoaderError, match="row 750, column 'b': '1,200' may have decimals or thousands"):
        table.infer_decimal_mark(table.names)
    lines[899] = "0,5\t-900"
    table, _ = read(tmp_path / "long.tsv", "\n".join(lines))
    table.infer_decimal_mark(table.names)
    rows = np.column_stack(table.numbers_of(table.names))[[747, 748, 898]]
    np.testing.assert_array_equal(rows, [[749, -749], [np.nan, 1.2], [0.5, -900]])
