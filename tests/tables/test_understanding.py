"""Which column of a table is its label, and how counters, totals, sentinels and tags are recognised."""

import numpy as np
import pandas as pd
import pytest

from tests.loader.helpers import make
from tests.tables.helpers import learnt_from, opened, raw, said, stored
from veles_lite.error import LoaderError
from veles_lite.loader import describe


def table(file, name="table.csv", header=True, **columns):
    return file(pd.DataFrame(columns).to_csv(index=False, header=header), name)


@pytest.mark.parametrize("name", ["label", "Target", "labels"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_column_that_is_named_as_the_label_is_predicted(file, rng, name, place):
    columns = [("a", rng.random(20)), ("b", rng.random(20))]
    columns.insert(place, (name, np.arange(20) % 2))
    dataset = opened(table(file, **dict(columns)))
    assert (dataset.reader.label_column, learnt_from(dataset), dataset.findings.warnings) == (
        name,
        ["a", "b"],
        [],
    )


@pytest.mark.parametrize(
    ("names", "remedy"),
    [
        (["digit", "pixel0", "pixel1", "pixel2"], "'digit' or label_column='pixel2'"),
        (["class", "size", "age", "weight"], "'class' or label_column='weight'"),
        (["label", "target", "age", "weight"], "'label' or label_column='weight'"),
        (None, "0 or label_column=3"),
    ],
)
def test_a_likelier_label_is_a_refusal_that_names_both(file, rng, names, remedy):
    rows = [(n % 3, *rng.random(3)) for n in range(20)]
    path = file([names, *rows] if names else rows)
    with pytest.raises(LoaderError, match=f"Set label_column={remedy}"):
        describe(path)
    assert describe(path, label_column=0).targets == "labels"
    assert describe(path, label_column=-1).targets == "values"


ORDERS = {
    "from 1": lambda rng: np.arange(60) + 1,
    "in tens, downwards": lambda rng: 5000 - 10 * np.arange(60),
    "with gaps": lambda rng: np.cumsum(rng.integers(1, 9, 60)),
    "seconds": lambda rng: np.cumsum(rng.random(60)),
    "dates": lambda rng: pd.date_range("2024-01-01", periods=60),
}


@pytest.mark.parametrize("order", ORDERS)
def test_a_column_that_follows_the_rows_is_left_out_of_a_table_sorted_by_label(file, rng, order):
    columns = {"n": ORDERS[order](rng), "size": rng.random(60)}
    dataset = opened(path := table(file, **columns, kind=np.repeat(list("cab"), 20)))
    assert (
        learnt_from(dataset) == ["size"] and "follows the order of the rows" in dataset.findings.warnings[0]
    )
    assert "Left out: 'n' (the order of the rows)." in dataset.findings.facts
    assert learnt_from(opened(path, numeric_columns="n")) == ["n", "size"]
    assert learnt_from(opened(table(file, **columns, kind=rng.choice(list("cab"), 60)))) == ["n", "size"]


def test_a_counter_is_found_after_shuffling_and_beside_sorted_values(file, rng):
    counter, size = rng.permutation(60), rng.random(60)
    assert learnt_from(opened(table(file, n=counter, size=size, kind=counter // 30))) == ["size"]
    assert learnt_from(opened(table(file, n=range(60), size=size, price=np.sort(rng.random(60))))) == ["size"]
    area = np.sort(rng.random(60))  # A table may well be sorted by a quantity that its label depends on.
    assert learnt_from(opened(table(file, area=area, size=size, price=3 * area))) == ["area", "size"]


@pytest.mark.parametrize("form", ["{} {}", "{}|{}", "{}, {}", "{};{}", "['{}', '{}']"])
def test_tags_in_one_cell(file, rng, form):
    lone = "['{}']" if "[" in form else "{}"
    cells = [
        lone.format("scab"),
        lone.format("rust"),
        form.format("scab", "rust"),
        form.format("spot", "scab"),
        "",
    ]
    path = table(file, size=rng.random(10), faults=cells * 2)
    dataset, summary = opened(path), describe(path)
    assert (summary.targets, summary.notes, dataset.label_names) == ("tags", (), ["rust", "scab", "spot"])
    assert dataset.answers[:5].tolist() == [[0, 1, 0], [1, 0, 0], [1, 1, 0], [0, 1, 1], [0, 0, 0]]
    assert "seem to list tags" in describe(path, targets="labels").notes[0]
    assert describe(path, categorical_columns="faults").targets == "labels"


def test_tags_may_be_numbers(file, rng):
    dataset = opened(table(file, size=rng.random(8), parts=["1", "2", "1 2", "16 2"] * 2))
    assert (dataset.targets, dataset.label_names) == ("tags", ["1", "16", "2"])


@pytest.mark.parametrize(
    "classes",
    [
        ["very good", "good", "bad", "very bad"],
        ["spam", "not spam"],
        ["Iris setosa", "Iris virginica"],
        ["Li, A", "Wu"],
    ],
)
def test_classes_of_several_words_are_no_tags(file, rng, classes):
    summary = describe(table(file, size=rng.random(4 * len(classes)), kind=classes * 4))
    assert (summary.targets, summary.notes) == ("labels", ())


@pytest.mark.parametrize("mark", [-200, -999, 9999, 9999.9])
def test_a_number_that_stands_for_gaps_is_found_in_inputs_and_label(file, rng, mark):
    a, b, y = rng.uniform(600, 2000, 50).round(), rng.uniform(-2, 40, 50).round(1), rng.random(50)
    a[:4], b[4], y[-3:] = mark, mark, mark
    summary = describe(path := table(file, a=a, b=b, y=y))
    assert (
        f"{mark} is taken for a missing value in 8 cells" in summary.notes[0]
        and summary.class_lengths[-1] == 47
    )
    loader = make(path, targets="values")
    assert raw(loader)[:, [1, 3]].sum(0).tolist() == [4, 1] and np.abs(raw(loader)[:, 2]).max() <= 40
    assert stored(loader).read(file(f"a,b\n{mark:.2f},1\n", "new.csv"))[1][0, 1] == 1
    assert not any("taken for" in note for note in describe(path, missing_values=mark).notes)
    assert describe(path, missing_values=mark).class_lengths[-1] == 47
    assert describe(path, missing_values="NA").class_lengths[-1] == 50


def test_common_extremes_are_no_gaps(file, rng):
    columns = {
        "gain": np.r_[np.zeros(60), rng.uniform(1000, 1100, 40)],
        "pixel": np.r_[np.full(5, 255), rng.integers(0, 30, 95)],
        "celsius": np.r_[np.full(5, -1), rng.integers(0, 30, 95)],
        "percent": np.r_[np.full(5, 99), rng.integers(0, 90, 95)],
        "y": rng.choice([-1, 1], 100),
    }
    summary = describe(table(file, **columns))
    assert not summary.notes and summary.sample_shape == (4,)


def test_words_may_be_set_to_stand_for_gaps(file):
    loader = make(file("size,town,y\n1,unknown,a\nunknown,Ulm,b\n3,,a\n"), missing_values=["unknown"])
    assert raw(loader).tolist() == [[1, 0, 1, 0], [3, 1, 0, 1], [3, 0, 1, 0]]


@pytest.mark.parametrize(
    "below",
    [
        ["Total,{0},{1}"],
        ["Gesamt,{0},{1}"],
        [",{0},{1}"],
        ["a,{0},{1}"],
        ["Sum,{0},"],
        ["Total,{0}"],
        ["Average,{2:.2f},{3:.2f}"],
        ["Σ,{0},{1}", ",{2:.2f},{3:.2f}"],
    ],
)
def test_rows_of_totals_are_left_out_by_their_numbers(file, rng, below):
    values = rng.uniform(1, 90, (20, 2)).round(1)
    rows = ["shop,sold,price", *(("ab"[n % 2], *row) for n, row in enumerate(values))]
    summary = describe(file(rows + [row.format(*values.sum(0), *values.mean(0)) for row in below]))
    assert (summary.class_lengths[-1], summary.notes) == (20, ()) and "being totals" in said(summary)


def test_no_ordinary_last_row_is_taken_for_totals(file, rng):
    for count in [5, 8, 12, 30] * 10:
        columns = {"shop": [f"s{n}" for n in range(count)], "a": rng.integers(0, 5, count)}
        path = table(file, **columns, b=rng.normal(size=count).round(1), y=rng.integers(0, 2, count))
        assert opened(path).class_lengths[-1] == count


@pytest.mark.parametrize("style", ["%Y-%m", "%Y/%m", "%m/%Y", "%Y %b", "%B %Y", "%YM%m", "quarters"])
def test_months_and_quarters_are_dates(file, style):
    days = np.arange("1749-01", "1755-01", 3, "datetime64[M]").astype("datetime64[D]")
    cells = [
        f"{day.year} Q{day.month // 3 + 1}" if style == "quarters" else f"{day:{style}}"
        for day in days.tolist()
    ]
    loader = make(table(file, month=cells, spots=np.arange(24) + 0.5), targets="values")
    assert raw(loader)[:, 0].tolist() == days.astype(int).tolist() and loader.sample_shape == (3,)


def test_seasons_are_no_months(file):
    seasons = ["2010-11", "2011-12", "2009-10", "2012-13"] * 3
    assert "'season' (4 categories)" in said(describe(table(file, season=seasons, y=[0, 1] * 6)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("rows", [0, 900])
def test_the_encoding_is_judged_by_all_of_a_table(file, encoding, rows):
    text = "size,town,y\n" + "1.5,Ulm,a\n" * rows + "2.5,Köln €,é\n"
    assert opened(file(text.encode(encoding)), categorical_columns="y").label_names[-1] == "é"


@pytest.mark.parametrize(
    ("name", "other", "expected"),
    [("who", "a", "who"), ("frame", "a", "frame"), ("y", "y ", "y (to predict)")],
)
def test_the_labels_beside_a_frame_may_have_any_name(rng, name, other, expected):
    x, y = pd.DataFrame({other: rng.random(20)}), pd.Series(["man", "woman"] * 10, name=name)
    dataset = opened({"x_train": x, "y_train": y})
    assert (dataset.reader.label_column, dataset.label_names) == (expected, ["man", "woman"])
    assert learnt_from(dataset) == [other.strip()]


@pytest.mark.parametrize(
    ("cells", "fault"),
    [
        (["1", "2", "3+"] * 20, r"'3\+' is not a number"),
        ([f"PC {n}7" if n % 3 == 2 else f"{n}7" for n in range(60)], "'PC 27' is not a number"),
        (["2010-11", "2011-12", "2012-13"] * 20, "'2012-13' is not a date"),
    ],
    ids=["grades", "serials", "seasons"],
)
def test_a_column_that_is_declared_numeric_never_becomes_text(file, rng, cells, fault):
    path = table(file, a=cells, size=rng.random(60), kind=rng.choice(list("ab"), 60))
    assert all(column.kind == "category" for column in opened(path).reader.columns if column.name == "a")
    with pytest.raises(LoaderError, match=f"row 4, column 'a': {fault}"):
        opened(path, numeric_columns="a")


def test_numeric_columns_overrules_the_file_and_conflicts_with_categorical_columns(rng):
    frame = pd.DataFrame({"rooms": pd.Categorical([1, 2, 4] * 4), "price": rng.random(12)})
    assert describe(frame).sample_shape == (3,)
    assert raw(make({"x_train": frame}, numeric_columns="rooms", targets="values"))[:3, 0].tolist() == [
        1,
        2,
        4,
    ]
    with pytest.raises(LoaderError, match="'rooms' is in both categorical_columns and numeric_columns"):
        describe(frame, numeric_columns="rooms", categorical_columns=0)
