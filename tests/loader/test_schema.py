"""How the columns of a table become inputs, in training and in prediction."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loader.helpers import images, make, one_epoch, save
from tests.support import assert_close, device_for
from tests.tables.helpers import raw, said, stored
from veles_lite.error import LoaderError
from veles_lite.loader import VALID, Preprocessing, describe
from veles_lite.loader.formats.base import stored_reader


@pytest.fixture
def file(tmp_path):
    def write(content, name="table.csv"):
        text = content if isinstance(content, str | bytes) else "".join(f"{row}\n" for row in content)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


def flats(count=30):
    return [f"{1 + n * 0.37:.2f},{'abc'[n % 3]},{('no', 'yes')[n % 2]}" for n in range(count)]


def test_text_is_one_hot_and_gaps_are_filled_from_training_and_flagged(file, tmp_path):
    file("size,town,sold\n1,Ulm,no\nNA,Kiel,yes\n2,,no\n9,Ulm,yes\n", "train.csv")
    file("sold,town,size\nno,Kiel,100\nno,N/A,\n", "val.csv")
    summary = describe(tmp_path)
    assert not summary.notes and "'town' (3 categories, one for missing values)" in said(summary)
    assert "flagged: 'size'" in said(summary) and "'sold' as one of 2 classes" in summary.facts[0]
    validation = [[100, 0, 0, 1, 0], [2, 1, 1, 0, 0]]
    training = [[1, 0, 0, 0, 1], [2, 1, 0, 1, 0], [2, 0, 1, 0, 0], [9, 0, 0, 0, 1]]
    assert raw(make(tmp_path)).tolist() == validation + training


def test_further_rows_with_new_categories_and_gaps_are_answered_with_a_warning(file, caplog):
    preprocessing = stored(make(file(["size,town,sold", *flats(5)])))
    _, samples = preprocessing.read(file("town,size\nB,$1.5\nRome,2\na,\n", "new.csv"))
    assert_close(samples, [[1.5, 0, 1, 0], [2, 0, 0, 0], [1.74, 1, 0, 0]])
    assert "row 3, column 'town': training had no category 'Rome'" in caplog.text
    assert "row 4, column 'size': the value is missing" in caplog.text
    preprocessing.read(file("town,size\na,1.5\na,1500\n", "new.csv"))
    assert "row 3, column 'size': 1500 is far outside" in caplog.text
    with pytest.raises(LoaderError, match=r"row 3, column 'size': 3e\+38 is far outside"):
        preprocessing.read(file("town,size\na,1.5\na,3e38\n", "new.csv"))


def test_a_reader_without_a_schema_fills_nothing(file):
    reader = {"kind": "table", "all_columns": ["size", "zone", "y"], "columns": ["size", "zone"]}
    reader |= {"categories": [None, ["EU", "NA"]], "has_header": True, "label_column": "y"}
    preprocessing = Preprocessing(
        (3,), "float32", (3,), stored_reader(reader | {"encoding": None, "decimal": None}), []
    )
    assert preprocessing.read(file("zone;size\nNA;1,5\n"))[1].tolist() == [[1.5, 0, 1]]
    for content, message in (("zone,size\nEU,\n", "missing"), ("zone,size\nEU,1e39\n", "too large")):
        with pytest.raises(LoaderError, match=f"row 2.*{message}"):
            preprocessing.read(file(content))


@pytest.mark.parametrize("opened", [[2], [50], [199], [50, 120], [50, 51]])
@pytest.mark.parametrize("label", ['"big one', '"big one\n'])
def test_an_open_quotation_mark_is_named_by_its_row(file, opened, label):
    rows = ["size,town,sold", *flats(200)]
    preprocessing = make(file(rows)).preprocessing
    for index in opened:
        rows[index + 1] = f"1.5,a,{label}"
    for read in (describe, preprocessing.read):
        with pytest.raises(LoaderError, match=f"row {opened[0] + 2}: a quotation mark is opened"):
            read(file("\n".join(rows)))


def test_two_stray_marks_are_not_a_cell_but_an_address_is(file):
    with pytest.raises(LoaderError, match="row 2: a quotation mark"):
        describe(file('a,b,c\n1,2,"big\n3,4,small\n5,6,7"\n'))
    address = '1,"12 Main St, Apt 4\nSpringfield, IL",5\n2,elsewhere,6\n'
    assert describe(file("a,b,c\n" + address)).class_lengths == (0, 0, 2)


def test_the_row_names_of_r_are_left_out(file):
    rows = ['"size" "age" "price"', '"1" 4.2 31 1420', '"2" 5.5 20 1800']
    loader = make(file(rows), label_column="price", targets="values")
    assert_close(raw(loader), [[4.2, 31], [5.5, 20]])
    assert loader.target_normalizer.mean.tolist() == [1610]
    assert_close(loader.preprocessing.read(file(['"age" "size"', '"7" 9 4.5']))[1], [[4.5, 9]])


@pytest.mark.parametrize(
    "content", ["size\n1,9\n7,5\n", "1,9\n7,5\n", 'size\n"1,9"\n"7,5"\n', "size\n1.9\n7.5\n"]
)
def test_a_lone_column_keeps_its_decimal_commas(file, content):
    preprocessing = stored(make(file("size;price\n1,5;10\n8,25;20\n"), targets="values"))
    assert preprocessing.read(file(content))[1].tolist() == [[1.9], [7.5]]


@pytest.mark.parametrize(
    ("first", "below", "is_header"),
    [
        ("2019,2020,2021,2022", "{0:.2f},{1:.2f},{0:.3f},{1:.1f}", True),
        ("2019,2020,2021,2022", "2{0:03.0f}.5,1{1:03.0f}.5,2{1:03.0f}.5,2{0:03.0f}.25", True),
        ("2019,2020,2021", "{0:.0f},{1:.0f},{0:.0f}", True),
        ("2019,2020", "{0:.2f},{1:.2f}", True),
        ("label,0,1,2,3", "{2},{0:.0f},{1:.0f},{0:.0f},{1:.0f}", True),
        ("400.5,410.5,420.5,kind", "{0:.2f},{1:.2f},{0:.1f},{2}", True),
        ("colour,kind", "{2}{2},{2}", True),
        ("aa,a", "{2}{2},{2}", False),
        ("0,0,0,0", "{0:.2f},{1:.2f},{0:.3f},{1:.1f}", False),
        ("?,,a", "{0:.2f},{1:.2f},{2}", False),
        ("5.5,7.25,rare", "{0:.2f},{1:.2f},{2}", False),
    ],
)
def test_the_header_is_decided_by_the_columns_and_said(file, rng, first, below, is_header):
    summary = describe(file([first, *(below.format(*rng.uniform(1, 50, 2), "ab"[n % 2]) for n in range(40))]))
    assert summary.class_lengths[-1] == 41 - is_header
    assert ("row 1 names its columns" if is_header else "has no header") in said(summary)


@pytest.mark.parametrize("reading", [{"ignore_columns": "id"}, {}])
def test_a_file_without_names_that_fits_in_two_ways_is_refused(file, reading):
    preprocessing = stored(make(file("id,a,b,y\n1,0.5,1.5,0\n2,2.5,3.5,1\n"), **reading))
    with pytest.raises(LoaderError, match=r"ambiguous.*'id', 'a', 'b'; or 'a', 'b', 'y'"):
        preprocessing.read(file("0.5,1.5,0\n"))
    for content in ("0.5,1.5\n", "9,0.5,1.5,0\n", "b,a\n1.5,0.5\n"):
        assert preprocessing.read(file(content))[1][0, -2:].tolist() == [0.5, 1.5]


@pytest.mark.parametrize("source", ["table", "arrays"])
@pytest.mark.parametrize(("start", "step"), [(900_000_000.25, 1), (0, 1e-50), (0, 1e40)])
def test_a_column_is_standardised_before_it_is_cast(file, device, source, start, step):
    values, labels = start + step * np.arange(60.0), np.arange(60) % 2
    data = {"x_train": values, "y_train": labels}
    if source == "table":
        data = file(["x,y", *(f"{value!r},{n % 2}" for n, value in enumerate(values.tolist()))])
    loader = make(data, device, normalization_type="standard")
    expected = (np.arange(60.0) - 29.5) / np.arange(60).std()
    assert_close(one_epoch(loader)[0][:, 0], expected)
    assert_close(stored(loader).transform(values, device)[:, 0], expected)


def test_a_device_without_float64_gets_such_a_column_standardised(monkeypatch):
    monkeypatch.setattr(device := device_for("cpu"), "has_float64", False)
    arrays = {"x_train": 9e8 + np.arange(60.0), "y_train": np.arange(60) % 2}
    assert len(np.unique(one_epoch(make(arrays, device, normalization_type="standard"))[0])) == 60


def test_an_encoding_that_is_a_guess_is_said(file):
    table = "город,цена\nМосква,1\nТверь,2\n"
    assert "is read as Windows-1252" in said(describe(file(table.encode("cp1251"))))
    preprocessing = stored(make(file(table.encode("cp1251")), encoding="cp1251"))
    for encoding in ("cp1251", "utf-8", "utf-16"):
        assert preprocessing.read(file(table.encode(encoding)))[1].tolist() == [[1, 0], [0, 1]]


def test_prices_are_numbers_and_as_many_classes_as_rows_draw_a_warning(file):
    rows = [f"{100 + n / 2},${205029.21 + 1000 * n:.2f}" for n in range(100)]
    summary = describe(file(["area,price", *rows]))
    assert (summary.targets, summary.notes) == ("values", ()) and "from 205029 to 304029" in summary.facts[0]
    summary = describe(file(["area,price", *(row.replace("$", "about ") for row in rows)]))
    assert "100 classes in 100 samples" in summary.notes[0] and "'price'" in summary.notes[0]


def test_a_class_of_one_sample_is_named_with_its_row(file):
    (note,) = describe(file(["size,town,sold", *flats(), "0.5,a,ye"])).notes
    assert "only one sample: 'ye'" in note and "row 32" in note


def test_labels_stay_as_they_are_written(file):
    for labels in (["9007199254740992", "9007199254740993"], ["10%", "20%"], ["1", "2+"]):
        assert make(file(["x,y", *(f"{n / 2},{labels[n % 2]}" for n in range(8))])).class_names == labels


def test_a_constant_column_is_left_out(file, device):
    path = file(["dose,site,size,town,sold", *(f"0.1,here,{row}" for row in flats())])
    assert "Left out: 'dose' (constant), 'site' (constant)" in said(describe(path))
    preprocessing = stored(make(path, device))
    expected = preprocessing.transform(preprocessing.read(file("size,town\n2,a\n"))[1], device)
    for samples in (preprocessing.read(file("dose,size,town\n50,2,a\n"))[1], [[50, 2, 1, 0, 0]]):
        np.testing.assert_array_equal(preprocessing.transform(samples, device), expected)
    loader = make({"x_train": [[0.1, 1], [0.1, 3]], "y_train": [0, 1]}, normalization_type="standard")
    assert stored(loader).transform([[50, 3]]).tolist() == [[0, 1]]
    assert "constant in training: the columns at 0" in loader.get_metric_values()["data"]["facts"][-1]


@pytest.mark.parametrize(
    ("name", "cell", "warning", "is_learned"),
    [
        ("PassengerId", "{}", "left out as an ID", False),
        ("customer_id", "7{}3", "left out as an ID", False),
        ("counter", "{}", "counts up", True),
        ("name", "Mr {} Smith", "30 different texts", False),
        ("ID", "A{}", None, False),
        ("paid", "7{}3", None, True),
    ],
)
def test_ids_are_found(file, name, cell, warning, is_learned):
    path = file([f"{name},size,town,sold", *(f"{cell.format(n)},{row}" for n, row in enumerate(flats(), 1))])
    assert [warning in note and name in note for note in describe(path).notes] == ([True] if warning else [])
    assert (one_epoch(make(path))[0].std(0) > 0).sum() == 4 + is_learned
    if cell[-2:] != "th" and name != "ID":
        assert (
            not describe(path, numeric_columns=name).notes
            and raw(make(path, numeric_columns=name))[:, 0].std()
        )


def test_numbers_among_words_may_be_grades_or_codes(file):
    rows = [f"{('0', '1', '3+')[n % 3]},{'PC ' * (n % 3 == 0)}{n}7,{n % 2}" for n in range(60)]
    summary = describe(file(["children,ticket,y", *rows]))
    assert "'children' (3 categories)" in said(summary) and "'ticket' is left out" in summary.notes[0]


@pytest.mark.parametrize("style", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%b %d, %Y", "%d-%b-%Y"])
def test_dates_become_days_and_cycles(file, style):
    days = pd.date_range("2024-01-01", periods=20)
    loader = make(file(["day;y", *(f"{day:{style}};{n % 2}" for n, day in enumerate(days))]))
    samples = raw(loader)
    assert samples[:, 0].tolist() == list(range(19723, 19743)) and samples.shape[1] == 5
    assert_close(samples[7:, 3:], samples[:-7, 3:])  # The same day of the week.
    for content in (f'day\n"{days[1]:{style}}"\n', "day\n2024-01-02T00:00:00Z\n"):
        assert_close(stored(loader).read(file(content))[1], samples[1:2])


def test_times_of_day_are_kept(file):
    samples = raw(make(file("at,y\n2024-01-01 06:00,0\n2024-01-01 6:00 PM,1\n")))
    assert_close(samples[:, [0, 5]], [[19723.25, 1], [19723.75, -1]])


def test_a_table_of_image_paths_reads_the_images(file, tmp_path):
    photos = images(6)["x_train"]
    for number, image in enumerate(photos):
        save(tmp_path / f"images/{number}.png", image)
    for prefix, source in (("images/", "table.csv"), ("images\\", ""), ("", "")):
        file(["age,photo", *(f"{20.5 + n},{prefix}{n}.png" for n in range(6))])
        summary = describe(tmp_path / source)
        assert (summary.kind, summary.targets, summary.notes) == ("images", "values", ())
        loader = make(tmp_path / source, targets="values")
        np.testing.assert_array_equal(raw(loader), photos)
    for further in (file("photo\n4.png\n", "new.csv"), tmp_path / "images/4.png"):
        np.testing.assert_array_equal(stored(loader).read(further)[1], photos[4:5])
    (tmp_path / "images/3.png").unlink()
    with pytest.raises(LoaderError, match=r"row 5, column 'photo': there is no image '3\.png'"):
        describe(tmp_path / "table.csv")


def test_other_tables_in_the_folder_are_used_or_named(file, tmp_path):
    for name, count in (("train.csv", 20), ("eval.csv", 0), ("test_predictions.csv", 3)):
        file(["size,town,sold", *(flats(count) or ["99,a,no"])], name)
    with pytest.raises(LoaderError, match="no place beside its tables: test_predictions"):
        describe(tmp_path)
    assert describe(tmp_path, ignore_files="test_*").class_lengths == (0, 1, 20)


def frame(rng, count=40):
    return pd.DataFrame(
        {
            "size": np.where(np.arange(count) == 3, np.nan, rng.normal(1000, 50, count)),
            "rooms": pd.array([None, *rng.integers(1, 5, count - 1)], "Int64"),
            "town": [None, *rng.choice(["Ulm", "Kiel"], count - 1)],
            "lift": rng.random(count) < 0.5,
            "built": pd.to_datetime("2020-01-01") + pd.to_timedelta(rng.integers(0, 999, count), "D"),
            "sold": rng.choice(["no", "yes"], count),
        }
    )


def test_a_data_frame_goes_the_way_of_its_csv_file(tmp_path, rng):
    full_frame = frame(rng)
    full_frame.to_csv(tmp_path / "frame.csv")
    from_file, inputs = make(tmp_path / "frame.csv"), full_frame.drop(columns="sold")
    data, labels = one_epoch(from_file)
    assert_close(data.std(0), np.ones(14))
    for arrays in ({"x_train": full_frame}, {"x_train": inputs, "y_train": full_frame["sold"]}):
        loader = make(arrays)
        np.testing.assert_array_equal(one_epoch(loader)[0], data)
        assert loader.class_names == ["no", "yes"] and one_epoch(loader)[1].tolist() == labels.tolist()
        for preprocessing in (stored(loader), stored(from_file)):
            np.testing.assert_array_equal(preprocessing.transform(full_frame[full_frame.columns[::-1]]), data)
        np.testing.assert_array_equal(stored(loader).transform(inputs.to_numpy()), data)
    with pytest.raises(LoaderError, match="no column 'town'"):
        stored(loader).transform(inputs.drop(columns="town"))
    np.testing.assert_array_equal(stored(loader).transform(inputs.iloc[5][::-1]), data[5:6])
    unlabelled = make({"x_train": inputs, "y_train": full_frame["sold"].mask(full_frame.index < 2)})
    assert (unlabelled.class_names, unlabelled.total_samples) == (["no", "yes"], 38)
    assert describe(full_frame, label_column="size").targets == "values"


def test_data_frames_for_validation_and_several_targets(rng):
    x = pd.DataFrame({"a": rng.normal(size=9), "zone": pd.Categorical([1, 2, 3] * 3)})
    y = rng.normal(size=(9, 2))
    loader = make(
        {"x_train": x, "y_train": y, "x_valid": x[["zone", "a"]][:2], "y_valid": y[:2]}, targets="values"
    )
    ((_, targets),) = loader.batches(VALID)
    assert_close(loader.target_normalizer.denormalize(targets), y[:2], 1e-6)
    assert_close(raw(loader)[:2], np.c_[x["a"][:2], np.eye(3)[:2]])


WORDS = ["red", "dark blue", "a,b", "a;b", 'say "hi"', "two\nlines", "café", "x|y", "it's", "#1 hit"]


@st.composite
def tables(draw):
    """Draw random columns by name, and the bytes of a file that holds them in a random dialect."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count, delimiter = int(rng.choice([3, 8, 40, 250])), rng.choice(list(",;\t| "))
    decimal, has_header = rng.choice(list(".,")), rng.random() < 0.8
    columns = {}
    for index in range(rng.integers(1, 5)):
        values = rng.normal(0, 10.0 ** rng.integers(0, 5), count).round(rng.integers(0, 5))
        values[rng.random(count) < rng.choice([0, 0, 0.2])] = np.nan
        words = rng.choice(rng.choice(WORDS, 3), count)
        columns[f"{rng.choice(['size', 'net weight', 'größe', 'a, b'])} {index}"] = (
            words if rng.random() < 0.3 else values
        )
    columns["kind"] = rng.choice(["no", "yes"], count)
    gap = rng.choice(["NA", "nan", "?", *[""] * 2 * (delimiter != " ")])

    def cell(value):
        return (
            value
            if isinstance(value, str)
            else gap
            if np.isnan(value)
            else f"{value:.10g}".replace(".", decimal)
        )

    text, quoting = io.StringIO(), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=str(delimiter), quoting=int(quoting), lineterminator="\r\n")
    rows = [list(columns)] * has_header + [
        list(map(cell, row)) for row in zip(*columns.values(), strict=True)
    ]
    rows = [["Survey"], []] * (rng.random() < 0.2) + rows + [[]] * rng.integers(0, 3)
    writer.writerows([*row, *[""] * (delimiter != " " and count == 8)] for row in rows)
    content = text.getvalue().replace("\r\n", rng.choice(["\n", "\r\n", "\r"]))
    return columns, content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def expected_inputs(values):
    if values.dtype.kind == "U":
        known = sorted({" ".join(word.split()) for word in values})
        return [[" ".join(word.split()) == each for word in values] for each in known * (len(known) > 1)]
    gaps = np.isnan(values)
    if gaps.all():
        return []
    return [np.where(gaps, np.sort(values[~gaps])[(~gaps).sum() // 2], values), *[gaps] * int(gaps.any())]


@settings(max_examples=12 * settings.default.max_examples)
@given(tables())
def test_a_table_in_any_dialect_reads_back_as_written_or_is_refused_by_row(tmp_path_factory, table):
    columns, content = table
    *inputs, labels = columns.values()
    expected = [each for values in inputs for each in expected_inputs(values)]
    (path := tmp_path_factory.getbasetemp() / "dialect.csv").write_bytes(content)
    try:
        loader = make(path, minibatch_size=300)
    except LoaderError as error:  # Only an ambiguous table, or one without inputs, may be refused.
        assert not expected or (", row " in str(error) and " Set " in str(error)), error
        return
    np.testing.assert_array_equal(raw(loader), np.float32(expected).T)
    assert [loader.class_names[label] for label in one_epoch(loader)[1]] == labels.tolist()
