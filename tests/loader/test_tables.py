import gzip
from pathlib import Path

import numpy as np
import pytest

from tests.loader.helpers import make, one_epoch
from tests.support import assert_close
from veles_lite.error import LoaderError
from veles_lite.loader import describe
from veles_lite.loader.formats.tables import parsing

CLEAN = "länge,weight,kind\n5.1,1200.5,café\n-4.9,3,tea\n0.25,1e-2,tea\n7,2.125,café\n"
VALUES = [[5.1, 1200.5], [-4.9, 3], [0.25, 0.01], [7, 2.125]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
BODY = CLEAN.partition("\n")[2]


@pytest.fixture
def read(tmp_path):
    def load(content, name="table.csv", **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return make(tmp_path / name, **settings)

    return load


def raw(loader):
    return loader.raw_samples(range(loader.total_samples))


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "semicolons and points": CLEAN.replace(",", ";"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in GERMAN.split()),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "    "),
    "mark": CLEAN.encode("utf-8-sig"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without mark": CLEAN.encode("utf-16-le"),
    "old mac": CLEAN.replace("\n", "\r"),
    "accents apart": CLEAN.replace("café\n-", "cafe\u0301\n-"),
    "title": "Drinks, 2024\n\nExported by the lab\n" + CLEAN,
    "title with commas": "Drinks, hot, cold, and more, 2024\n" + CLEAN,
    "padded title": "Drinks;;\n;;\n" + GERMAN,
    "title without header": "Drinks\n" + BODY,
    "comment": "# length, weight, kind, and more\n" + CLEAN,
    "header as a comment": "# " + CLEAN,
    "separator line": "sep=;\n" + GERMAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "stray spaces": CLEAN.replace(",", " ,\xa0").replace("\n", " \n "),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.split()),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("-4", "−4"),
    "german thousands": GERMAN.replace("1200,5", "1.200,5"),
    "no header": BODY,
    "numbered header": "0,1,kind\n" + BODY,
    "row numbers": "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(CLEAN.split())),
    "row names, as R writes them": "".join(
        f'"{n}" ' * bool(n) + line.replace(",", " ") + "\n" for n, line in enumerate(CLEAN.split())
    ),
    "header as NumPy's comment": "# " + CLEAN.replace(",", " "),
    "doubled tabs": CLEAN.replace(",", "\t").replace("\t3\t", "\t\t3\t\t").replace("länge", "länge\t"),
    "joined files": CLEAN.replace("0.25", "länge,weight,kind\n# the second day\n0.25"),
    "line break in a cell": CLEAN.replace("weight", '"net\nweight"'),
    "currency": "a,b,c\n€5.1,$1200.5,café\n-€4.9,$3,tea\n€0.25,$0.01,tea\n€7,2.125,café\n",
    "units": 'a,b,c\n5.1 kg,"1,200.5%",café\n(4.9 kg),3%,tea\n0.25kg,0.01 %,tea\n7 kg,2.125%,café\n',
    "row without a label": CLEAN + "1,2,NA\n3,4,\n",
    "gzipped": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_reads_like_a_clean_one(read, form):
    loader = read(SAVED[form])
    np.testing.assert_array_equal(raw(loader), np.float32(VALUES))
    assert loader.class_names == ["café", "tea"] and one_epoch(loader)[1].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["€/m²", "T (°C)", "µg/m³", "名前", "±", "цена"])
def test_signs_in_a_header_do_not_mislead_about_the_encoding(read, name, encoding):
    rows = "".join(f"\n{n * 0.37 % 9:.2f},{n * 7 % 13}.5,{'ab'[n % 2]}" for n in range(60))
    assert read(f"{name},size,kind{rows}".encode(encoding)).preprocessing.reader.all_columns[:2] == [
        name,
        "size",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + GERMAN.replace("0,25", "o,25"), "row 6, column 'länge': 'o,25' is not a number"),
        (CLEAN.replace(",3,", ",inf,"), "'inf' is not a number"),
        (CLEAN.replace(",3,", ",1_0,"), "'1_0' is not a number"),
        (CLEAN.replace(",3,", ",3%,"), "'3%' is not a number"),
        (CLEAN.replace(",3,", ",1e999,"), "'1e999' is too large"),
        (CLEAN.replace(",3,", ',"3,5",'), "row 3, column 'weight': '3,5' .* another decimal mark"),
        (CLEAN.replace("3,tea", "3"), "row 3: 2 cells, in a table of 3"),
        (CLEAN.replace("3,tea", "3,5,tea"), "row 3: 4 cells, in a table of 3"),
        (BODY.replace("5.1", "5.l") + BODY * 9, "row 1, column 1: '5.l' is not a number.*header=True"),
        ("5.1\n" + BODY, "row 1: 1 cell, in a table of 3"),
        ("size,price\n1,9,200\n1,5,300\n", "row 2: 3 cells, under a header of 2 names"),
        ("a\tb\tc\n1\t2\tx\n1\t2\tx\n3\t\t4\t5\ty\n5\t6\ty\n7\t6\ty\n", "row 4: 5 cells.* tab doubled"),
        ("a,day,b\n1,01/02/2024,x\n2,03/04/2024,y\n", "row 2, column 'day'.*Set date_format="),
        ("a,day,b\n1,2024-02-01,x\n2,2024-02-30,y\n", "row 3, column 'day': '2024-02-30' is not a date"),
        ("a,b\n$1.5,x\n$2.5,y\n€3.5,x\n", r"row 4, column 'a': '€3.5' is not a number in \$"),
        ("a,b\n1,\n2,\n", "'b' of .* is empty"),
        ("a,b\n1,0\n2,1\n3,x\n4,1\n", "row 4, column 'b': 'x' is not a number"),
        ("a;b\n1.200;x\n3;y\n", "row 2, column 'a': '1.200' may have decimals or thousands"),
        ('a,b\n"1,200",x\n3,y\n', "may have decimals or thousands"),
        ("1,2,3\n" + "1,5,2\n3,1,4\n" * 6, "header=True"),
        ("a,a,b\n1,2,x\n", "2 columns named 'a'"),
        ("a,b\n", "no rows"),
        ("\n\n", "is empty"),
        ("a\n1\n2\n", "no column to learn from"),
        (b"PK\3\4\24\0\6\0\10" + bytes(range(1, 200)), "no workbook"),
        (b"\24\0\6\0\10" + bytes(range(1, 200)), "not a text table"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_is_named_by_row_and_column(read, content, message):
    with pytest.raises(LoaderError, match=message):
        read(content)


def test_settings_resolve_ambiguities(read):
    assert raw(read("a;b\n1.200;x\n3;y\n", decimal=",")).tolist() == [[1200], [3]]
    assert read("1,2,3\n" + "1,5,2\n3,1,4\n" * 6, header=True).class_names == ["2", "4"]
    assert read("a,day,b\n1,01/02/2024,x\n2,03/02/2024,y\n", date_format="%d/%m/%Y").total_samples == 2
    assert read("a,b\n1,да\n2,нет\n".encode("cp1251"), encoding="cp1251").class_names == ["да", "нет"]
    assert read("a,b\n1,NA\n2,EU\n", categorical_columns="b").class_names == ["EU", "NA"]


def test_labels_are_not_retyped(read):
    assert read("a,b\n1,007\n2,7\n").class_names == ["007", "7"]
    assert read("a,b\n1,10\n2,9\n3,9.0\n").class_names == ["9", "10"]


def test_columns_are_chosen_by_name(read):
    table = "ID,Price,colour,size\nA1,10,red,1\nA2,20,blue,2\nA3,60,red,3\n"
    settings = {"label_column": "price", "ignore_columns": ["ID"], "targets": "values"}
    with pytest.raises(LoaderError, match=r"row 2, column 'colour'.*categorical_columns=\['colour'\]"):
        read(table, numeric_columns="colour", **settings)
    with pytest.raises(LoaderError, match="Did you mean 'colour'"):
        read(table, categorical_columns=["color"], **settings)
    loader = read(table, categorical_columns=["colour"], shuffle_limit=0, **settings)
    assert raw(loader).tolist() == [[0, 1, 1], [1, 0, 2], [0, 1, 3]]
    ((data, targets),) = loader
    assert_close(np.column_stack([data, targets]).std(0), np.ones(4))
    assert_close(loader.target_normalizer.denormalize(targets), [[10], [20], [60]], 1e-6)


def test_a_folder_of_tables_matches_columns_by_name(tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN, "utf-8")
    (tmp_path / "val.tsv").write_text("kind\tweight\tlänge\ntea\t2\t1\n", "utf-8")
    (tmp_path / "test.csv").write_text("weight,länge\n2,1\n", "utf-8")
    loader = make(tmp_path)
    assert loader.class_lengths == [0, 1, 4] and raw(loader)[0].tolist() == [1, 2]
    assert "test.csv is left out" in describe(tmp_path).notes[0]


@pytest.mark.parametrize(
    ("name", "file"), [("iris", "iris.csv"), ("wine", "wine_data.csv"), ("digits", "digits.csv.gz")]
)
def test_the_tables_of_scikit_learn_read_as_it_reads_them(name, file):
    from sklearn import datasets

    expected, path = getattr(datasets, f"load_{name}")(), Path(datasets.__file__).parent / "data" / file
    loader = make(path, minibatch_size=500)
    np.testing.assert_array_equal(raw(loader), np.float32(expected.data))
    assert one_epoch(loader)[1].tolist() == expected.target.tolist()
    assert loader.class_names == list(map(str, expected.target_names)) and describe(path).targets == "labels"


@pytest.mark.parametrize(
    ("labels", "targets"),
    [("ab" * 20, "labels"), ([0, 1] * 20, "labels"), ([0.5, 1] * 20, "values"), (range(40), "values")],
)
def test_describe_tells_classes_from_numbers(tmp_path, labels, targets):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"1,{label}\n" for label in labels))
    assert describe(tmp_path / "t.csv").targets == targets


def test_limits(read, monkeypatch):
    with pytest.raises(LoaderError, match="1,001 categories"):
        read("id,y\n" + "".join(f"n{n},1\n" for n in range(1001)), categorical_columns=["id"])
    monkeypatch.setattr(parsing, "MAX_TABLE_BYTES", 200)
    for content in (CLEAN * 9, gzip.compress(CLEAN.encode() * 9)):
        with pytest.raises(LoaderError, match="limit of 200 bytes"):
            read(content)
