"""Rows that are sequences: in tables, and in the files of the time-series archives."""

import numpy as np
import pytest

from tests.loader.helpers import make
from tests.sequences.archive import signals, unpack
from tests.tables.helpers import opened, raw, said, stored
from veles_lite.error import LoaderError, UserError
from veles_lite.loader import describe, pack
from veles_lite.loader.formats.files import Upload
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.stored_run import StoredRun, resuming

NAN = np.nan
WALKS = np.cumsum(np.random.default_rng(0).normal(size=(12, 20)), 1).round(3)
CLASSES = 1 + np.arange(12) % 2


def joined(values, mark=","):
    return mark.join(map(str, values))


def written(form, x=WALKS, y=CLASSES):
    rows = list(zip(x, y, strict=True))
    if form == "ts":
        head = "# Walks\n@problemName Walk\n@univariate true\n@classLabel true 1 2\n@data\n"
        return head + "".join(f"{joined(row)}:{label}\n" for row, label in rows)
    if form == "arff":
        head = "% Walks\n@relation Walk\n" + "".join(
            f"@attribute att{n} numeric\n" for n in range(x.shape[1])
        )
        return head + "@attribute target {1,2}\n@data\n" + "".join(f"{joined([*r, c])}\n" for r, c in rows)
    if form == "tsv":
        return "".join(joined([label, *row], "\t") + "\n" for row, label in rows)
    return "".join("".join(f"{value:16.7e}" for value in (label, *row)) + "\n" for row, label in rows)


FORMS = ["ts", "arff", "tsv", "txt"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_sequences_and_predicts_from_all_others(file, form):
    paths = {each: file(written(each), f"Walk_TRAIN.{each}") for each in FORMS}
    summary, loader = describe(paths[form]), make(paths[form])
    assert (summary.layout, summary.targets, summary.notes, loader.class_names) == (
        "NTC",
        "labels",
        (),
        ["1", "2"],
    )
    np.testing.assert_array_equal(raw(loader), np.float32(WALKS[..., None]))
    assert opened(paths[form]).answers.tolist() == CLASSES.tolist()
    uploads = [Upload("the body", written(each).encode()) for each in FORMS[:2]]
    for further in (*paths.values(), file(WALKS), *uploads):
        np.testing.assert_array_equal(
            stored(loader).inputs.read([further], Settings()).samples, WALKS[..., None]
        )


@pytest.mark.parametrize("first", range(len(FORMS)))
def test_a_folder_in_several_forms_is_read_from_one_and_says_so(file, tmp_path, first):
    for form in FORMS[first:]:
        (
            file(written(form), f"Walk_TRAIN.{form}"),
            file(written(form, WALKS[:4], CLASSES[:4]), f"Walk_TEST.{form}"),
        )
    file("Twelve walks.", "Walk.txt")
    summary = describe(tmp_path)
    assert (summary.class_lengths, summary.sample_shape) == ((4, 0, 12), (20, 1))
    assert f"Walk_TRAIN.{FORMS[first]} for training" in said(summary) and "(Walk.txt" in said(summary)
    file(written("ts"), "Running_TRAIN.ts")
    with pytest.raises(LoaderError, match=r"no place.*Running_TRAIN\.ts"):
        describe(tmp_path)


def test_an_archives_file_may_be_a_plain_table_or_have_its_class_last(file, tmp_path):
    path = file(written("tsv"), "Walk_TRAIN.tsv")
    assert describe(path, format="table").sample_shape == (20,)
    assert pack(path, tmp_path / "pack").layout == describe(tmp_path / "pack").layout == "NTC"
    last = file([joined([*row, label], "\t") for row, label in zip(WALKS, CLASSES, strict=True)], path.name)
    assert opened(last).answers.tolist() == CLASSES.tolist()
    assert describe(file(written("arff"), "walks.arff")).layout == "NTC"


@pytest.mark.parametrize("layout", ["NTC", "NCT"])
@pytest.mark.parametrize("end", ["", ",", ",NaN"])
def test_a_table_with_a_layout_is_sequences_whose_last_gaps_are_padding(file, layout, end):
    path = file(f"a,0.5,1.5,2.5,3.5\nb,1.5,,3.5{end}\na,7.5{end * 3}\nb,4.5,5.5,6.5,7.5\n")
    loader = make(path, label_column=0, layout=layout)
    expected = [[0.5, 1.5, 2.5, 3.5], [1.5, 2.5, 3.5, NAN], [7.5, NAN, NAN, NAN], [4.5, 5.5, 6.5, 7.5]]
    np.testing.assert_array_equal(raw(loader), np.expand_dims(expected, layout.index("C")))
    np.testing.assert_array_equal(stored(loader).read(path)[1], raw(loader))
    for shorter in ("1.5,2.5,3.5\n7.5\n", "b,1.5,2.5,3.5\na,7.5\n"):
        np.testing.assert_array_equal(stored(loader).read(file(shorter, "new.csv"))[1], raw(loader)[1:3])
    with pytest.raises(LoaderError, match="may be the label or a step"):
        stored(loader).read(file("1,2.5\n2,0.5\n", "new.csv"))


def test_steps_are_found_by_name_and_other_columns_are_accounted_for(file):
    rows = ["id,t1,t2,t3,label", "k1,1,2,3,a", "k2,4,5,,b"]
    loader = make(file(rows), layout="NTC", steps=5)
    assert stored(loader).read(file("t3,t1,t2\n9,7,8\n", "new.csv"))[1][0, :3, 0].tolist() == [7, 8, 9]
    assert loader.sample_shape == (5, 1) and describe(file(rows), layout="NT").n_tokens == 6
    with pytest.raises(LoaderError, match=r"'k1' is not a number.*ignore_columns=\['town'\]"):
        describe(file([rows[0].replace("id", "town"), *rows[1:]]), layout="NTC")


TWO_CHANNELS = [[[1, 10], [2, 20], [3, 30]], [[4, 40], [5, 40], [NAN, NAN]]]


@pytest.mark.parametrize(
    "text",
    [
        "@univariate false\n@classLabel true up down\n@data\n1,?,3:10,20,30:up\n\n4,5:40:down\n",
        "@TIMESTAMPS True\n@classlabel true up down\n@DATA\n"
        "(0:00,1),(0:01,NaN),(0:02,3):(0,10),(1,20),(2,30):up\n"
        "(0,4),(1,5):(0,40),(1,?):down\n",
        "@relation r\n@attribute s relational\n@attribute a numeric\n@end s\n"
        "@attribute kind {up,down}\n@data\n"
        "'1,?,3\\n10,20,30',up\n\"4,5,?\\n40,?,?\",down\n",
    ],
    ids=["ts", "time stamps", "arff"],
)
def test_several_channels_of_unequal_lengths_with_missing_values(file, text):
    path = file(text, "walks.arff" if "@relation" in text else "walks.ts")
    loader = make(path)
    np.testing.assert_array_equal(raw(loader), TWO_CHANNELS)
    np.testing.assert_array_equal(stored(loader).read(path)[1], TWO_CHANNELS)
    np.testing.assert_array_equal(raw(make(path, layout="NCT")), np.swapaxes(TWO_CHANNELS, 1, 2))
    assert loader.class_names == ["down", "up"] and "2 missing values" in describe(path).notes[0]
    with pytest.raises(UserError, match="1 channel and up to 20 steps, and the net takes 2 and 3"):
        stored(loader).read(file(written("ts"), "other.ts"))


def test_targets_of_regression_and_none(file):
    dataset = opened(file("@targetLabel true\n@data\n" + "1,2:0\n3,4:1\n" * 3, "a.ts"))
    assert (dataset.targets, dataset.answers.tolist()) == ("values", [0, 1] * 3)
    assert describe(file("@classLabel false\n@data\n1,2:3,4\n", "a.ts")).targets == "input"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,2:a\n1,x:b", "row 4: 'x' is not a number"),
        ("1,2:a\n1,inf:b", "row 4: 'inf' is not a number"),
        ("1,2:a\n1,2:3,4:b", "row 4: 2 channels, where the first row has 1"),
        ("1,2:a\n1,2:c", "row 4: the label 'c' is none of the declared classes"),
        ("1,2:a\n1,2", "row 4: there is no label"),
        ("1,2:a\n?,?:b", "row 4: the sequence has no values"),
        ("", "no series"),
    ],
)
def test_a_fault_is_named_by_its_row(file, rows, message):
    with pytest.raises(LoaderError, match=message):
        describe(file(f"@classLabel true a b\n@data\n{rows}", "a.ts"))


@pytest.mark.full
@pytest.mark.parametrize("name", ["GunPoint", "BasicMotions", "JapaneseVowels"])
def test_the_archives_own_files(tmp_path, name):
    folder, expected = unpack(name, tmp_path), signals(name)
    assert describe(folder).class_lengths == (len(expected["y_test"]), 0, len(expected["y_train"]))
    for path in folder.glob(f"{name}_TRAIN.*"):
        loader = make(path)
        assert [loader.class_names[label] for label in loader.labels_] == expected["y_train"].tolist()
        for actual, signal in zip(raw(loader), expected["x_train"], strict=True):
            np.testing.assert_array_equal(actual[: signal.shape[1]], signal.T)
            assert np.isnan(actual[signal.shape[1] :]).all()


@pytest.mark.parametrize(("row", "column"), [("3,,9", "t2"), ("3,,4", "t2"), (",,4", "t1")])
def test_a_missing_token_is_an_error_in_training_and_prediction(file, row, column):
    rows = ["t1,t2,t3,label", "1,2,9,a", "4,5,,b"]
    fault = f"row 2, column '{column}': a token is missing"
    with pytest.raises(LoaderError, match=fault):
        describe(file([rows[0], f"{row},a", *rows[1:]]), layout="NT")
    with pytest.raises(LoaderError, match=fault):
        stored(make(file(rows), layout="NT")).read(file(["t1,t2,t3", row], "new.csv"))


def test_a_resumed_run_keeps_its_interpolated_tokens(file):
    rows = ["t1,t2,t3,label", "3,6,9,a", "4,5,6,b"]
    earlier = StoredRun(opened(file(rows), layout="NT").reader, "labels", [0, 0, 2], ["a", "b"])
    with resuming(earlier):
        loader = make(file([rows[0], "3,,9,a", rows[2]]), layout="NT")
    assert raw(loader).tolist() == [[3, 6, 9], [4, 5, 6]] and "Interpolated" in loader.findings_.warnings[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cell", ["1e999", "-1e999"])
def test_an_infinite_step_is_named(file, cell):
    steps = WALKS.astype(object)
    steps[1, 2] = cell
    with pytest.raises(LoaderError, match=f"column 'att2': '{cell}' is too large"):
        describe(file(written("arff", steps), "walks.arff"))


def test_a_first_column_that_leaks_the_label_is_no_step_unless_it_is_asked_for(file, rng):
    path = file(["n,t1,t2,label", *((n, *rng.random(2), "ab"[n // 30]) for n in range(60))])
    summary = describe(path, layout="NTC")
    assert summary.sample_shape == (2, 1) and "'n' (the order of the rows)" in said(summary)
    assert "gives the label away" in summary.notes[0]
    summary = describe(path, layout="NTC", numeric_columns="n")
    assert (summary.sample_shape, summary.notes) == ((3, 1), ())
