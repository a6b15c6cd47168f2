"""Workbooks, Parquet and ARFF files read as the text table of the same cells does."""

import datetime
import decimal
import io
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.loader.helpers import make
from tests.tables.helpers import learnt_from, opened, raw, said, stored
from veles_lite.error import LoaderError, MissingExtraError
from veles_lite.loader import describe, pack
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.files import Upload
from veles_lite.loader.formats.options import Settings

NAMES = ["size", "rooms", "town", "lift", "built", "sold"]
ROWS = [
    [1.234, 3, "Köln", True, datetime.datetime(2020, 1, 2), "no"],
    [None, 1200, "Bad Ems, Lahn", False, datetime.datetime(2021, 3, 4, 6), "yes"],
    [5.678, 2, None, True, None, "yes"],
    [-7.125, 4, "Köln", False, datetime.datetime(2019, 12, 31), "no"],
]
FRAME = pd.DataFrame(ROWS, columns=NAMES)
ARFF = """% Flats
@RELATION flats
@attribute size REAL
@attribute 'rooms' integer
@attribute town {Köln, 'Bad Ems, Lahn'}
@attribute lift {False,True}
@attribute built date "yyyy-MM-dd HH:mm"
@attribute sold{no,yes}

@data
1.234, 3, Köln, True, "2020-01-02 00:00", no
% A comment.
?,1200,'Bad Ems, Lahn',False,'2021-03-04 06:00',yes
5.678\t2\t?\tTrue\t?\tyes
{0 -7.125, 1 4, 4 "2019-12-31 00:00"}
"""


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), stream := io.BytesIO(), row_group_size=50_000)
    return stream.getvalue()


FILES = {
    "plain.xlsx": workbook(flats=[NAMES, *ROWS]),
    "titled.xlsx": workbook(flats=[["Flats in 2024"], [], *([None, *row] for row in [NAMES, *ROWS]), [], []]),
    "frame.parquet": FRAME.to_parquet(),
    "indexed.parquet": FRAME.set_axis([7, 3, 9, 1]).astype({"town": "category"}).to_parquet(row_group_size=3),
    "weka.arff": ARFF.encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_typed_file_reads_as_its_csv_for_training_packs_prediction_and_uploads(file, tmp_path, name):
    text, path = make(file(FRAME.to_csv(index=False))), file(FILES[name], name)
    assert not describe(path).notes and make(path).class_names == ["no", "yes"]
    pack(path, tmp_path / "pack")
    for loader in (make(path), make(tmp_path / "pack")):
        np.testing.assert_array_equal(raw(loader), raw(text))
    for further in (path, Upload("the body", FILES[name]), Upload(name, FILES[name])):
        samples = stored(text).inputs.read([further], Settings()).samples
        np.testing.assert_array_equal(np.float32(samples), np.float32(raw(text)))


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_is_refused(file, name):
    with pytest.raises(LoaderError, match=r"is damaged|cut short|no place in the header"):
        describe(file(FILES[name][:100], name))


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("plain.xlsx", "openpyxl", "excel"), ("frame.parquet", "pyarrow.parquet", "parquet")],
)
def test_a_missing_library_names_its_extra(file, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"\[{extra}\]"):
        describe(file(FILES[name], name))


@pytest.mark.parametrize("name", ["old.xls", "free.ods"])
def test_other_workbooks_are_refused_with_a_way_out(file, name):
    with pytest.raises(LoaderError, match=r"Save it as \.xlsx or CSV"):
        describe(file(b"PK\3\4", name))


def test_every_sheet_is_accounted_for(file):
    noted = describe(file(workbook(Notes=[["Made in May"]], Flats=[NAMES, *ROWS]), "a.xlsx"))
    assert noted.class_lengths[-1] == 4 and "only a few lines of text: 'Notes'" in said(noted)
    path = file(workbook(Towns=[["town", "people"], ["Köln", 10**6]], Flats=[NAMES, *ROWS]), "a.xlsx")
    with pytest.raises(LoaderError, match=r"several sheets: 'Towns', 'Flats'. Set sheet="):
        describe(path)
    with pytest.raises(LoaderError, match="Did you mean 'Flats'"):
        describe(path, sheet="Flat")
    loader = make(path, sheet="Flats")
    assert len(stored(loader).read(path, sheet="Flats")[1]) == loader.total_samples == 4
    summary = describe(file(workbook(Test=[NAMES, ROWS[0]], Training=[NAMES, *ROWS]), "b.xlsx"))
    assert summary.class_lengths == (1, 0, 4) and "'Training' for training, 'Test' for testing" in said(
        summary
    )


def test_typed_numbers_keep_their_value_beside_numbers_that_are_text(file):
    path = file(workbook(a=[["typed", "text", "y"], [1.234, "1,5", "a"], [5.678, "2,25", "b"]]), "a.xlsx")
    assert raw(make(path)).tolist() == np.float32([[1.234, 1.5], [5.678, 2.25]]).tolist()
    with pytest.raises(LoaderError, match="row 4, column 'x': '#DIV/0!' is not a number"):
        describe(file(workbook(a=[["x", "y"], [1, "a"], [2, "b"], ["#DIV/0!", "a"]]), "a.xlsx"))


def test_a_folder_may_mix_kinds_of_files(file, tmp_path):
    file(FILES["frame.parquet"], "train.parquet"), file(FILES["titled.xlsx"], "test.xlsx")
    samples = raw(make(tmp_path))
    np.testing.assert_array_equal(samples[:4], samples[4:])


def test_the_types_of_parquet(file):
    columns = {
        "price": [decimal.Decimal("1.25"), decimal.Decimal("2.50"), None],
        "day": [datetime.date(1970, 1, n) for n in (2, 3, 4)],
        "at": pa.array([0, 3600 * 10**9, 7200 * 10**9], pa.timestamp("ns", "+06:00")),
        "vector": [[1.0], [2.0], []],
        "tags": [["scab", "rust"], ["scab"], ["rust"]],
    }
    path = file(parquet(**columns), "a.parquet")
    with pytest.raises(LoaderError, match=r"'vector'.*holds list.*ignore_columns=\['vector'\]"):
        describe(path)
    dataset = opened(path, ignore_columns="vector")
    assert learnt_from(dataset) == ["price", "day", "at"] and dataset.reader.columns[0].range == [1.25, 2.5]
    assert dataset.times["day"].tolist() == [1, 2, 3] and (24 * dataset.times["at"]).round().tolist() == [
        6,
        7,
        8,
    ]
    assert (dataset.label_names, dataset.answers.tolist()) == (["rust", "scab"], [[1, 1], [0, 1], [1, 0]])


def test_declared_classes_and_categories_are_such_although_they_are_numbers(file):
    rows = "".join(f"{n % 3},{n * 7 % 40}\n" for n in range(40))
    head = f"@attribute zone {{0,1,2}}\n@attribute kind {{{','.join(map(str, range(40)))}}}\n@data\n"
    summary = describe(file(head + rows, "a.arff"))
    assert (summary.targets, summary.sample_shape, summary.layout) == ("labels", (3,), None)
    with pytest.raises(LoaderError, match="row 5: 3 cells, in a table of 2"):
        describe(file(head + "1,2\n1,2,3\n", "a.arff"))


def test_a_small_upload_cannot_take_much_memory(file):
    inputs = stored(make(file("town,y\na,0\nb,1\n"))).inputs
    long_text = pa.DictionaryArray.from_arrays(np.zeros(2000, np.int32), ["x" * 10**6])
    far_apart = openpyxl.Workbook()
    far_apart.active["XFD1"] = "town"
    for row in range(2, 300):
        far_apart.active.cell(row, 1, "a")
    far_apart.save(stream := io.BytesIO())
    short_rows = b"town" + (b",1" * 300 + b"\n") * 200 + b"a\n" * 10**5
    for content in (parquet(town=long_text), stream.getvalue(), short_rows):
        with pytest.raises(LoaderError, match=r"unpacks to far more|above the limit"):
            inputs.read([Upload("a", content)], Settings())
    many = Upload("a", parquet(town=np.zeros(10**6, np.int8)))
    assert len(many.content) < 10**4 and inputs.reader.working_bytes(many) > 10**8

    def admit(count):
        raise OverflowError(count)

    for upload, count in ((many, 10**6), (Upload("b", workbook(a=[["town"], *[["a"]] * 900])), 1)):
        with pytest.raises(OverflowError, match=f"^{count}$"):
            list(inputs.batches([upload], Settings(), Findings(), admit))


def test_any_white_space_is_blank_in_an_arff_file(file):
    text = "@relation r\n\f\n@attribute a numeric\n@attribute c {x,y}\n@data\n1,x\n\f\n2,y\n4,x\n"
    assert describe(file(text, "pages.arff")).class_lengths == (0, 0, 3)
    with pytest.raises(LoaderError, match=r"row 2: '@attribute a.*has no place in the header"):
        describe(file("@relation r\n@attribute a \f\n@data\n1\n", "untyped.arff"))
