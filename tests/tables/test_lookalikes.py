"""Sound tables that resemble faulty ones, and faulty tables that hardly show it."""

import numpy as np
import pandas as pd
import pytest

from tests.loader.helpers import make, save
from tests.tables.helpers import learnt_from, opened, said
from veles_lite.error import LoaderError
from veles_lite.loader import describe

ROWS = np.arange(120)


def table(file, **columns):
    return file(pd.DataFrame(columns).to_csv(index=False))


def test_a_quantity_that_only_rises_is_no_counter(file, rng):
    people = np.cumsum(rng.integers(900, 2000, 120))
    assert learnt_from(opened(table(file, people=people, x=rng.random(120), y=ROWS / 7))) == ["people", "x"]
    score = np.sort(rng.normal(size=120))
    passed = (score + rng.normal(0, 0.2, 120) > 0).astype(int)
    assert learnt_from(opened(table(file, score=score, x=rng.random(120), y=passed))) == ["score", "x"]


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("counter", [np.where(ROWS == 7, np.nan, ROWS), 2 * ROWS + ROWS // 9])
def test_a_counter_may_have_a_gap_or_skip_numbers(file, rng, counter, is_shuffled):
    order = rng.permutation(120) if is_shuffled else ROWS
    assert learnt_from(opened(table(file, n=counter[order], x=rng.random(120), y=order // 40))) == ["x"]


def test_a_first_row_of_totals_is_left_out(file, rng):
    a, y = rng.integers(1, 50, (2, 30))
    data = describe(table(file, shop=["All", *"abc" * 10], a=[a.sum(), *a], y=[y.sum(), *y]))
    assert data.class_lengths == (0, 0, 30) and "being totals: 1 row (2)" in said(data)


def test_the_numbered_header_of_pandas_is_no_sample(file, rng):
    assert describe(file(pd.DataFrame(rng.integers(0, 3, (30, 3))).to_csv())).class_lengths == (0, 0, 30)
    lone = file(pd.DataFrame(rng.random(30)).to_csv())
    assert describe(lone, targets="input").class_lengths == (0, 0, 30)


def test_a_class_of_two_words_does_not_become_two_tags(file, rng):
    data = describe(table(file, x=rng.random(20), y=["pop", "rock", "pop rock", "jazz", "hip hop"] * 4))
    assert data.targets == "labels" and "seem to list tags" in data.notes[0]
    data = describe(table(file, x=rng.random(20), y=["pop", "rock", "pop rock", "pop"] * 5))
    assert "'pop' (75.0%), 'rock' (50.0%)" in said(data)


@pytest.mark.parametrize(
    ("step", "form"), [("W-MON", "%G-W%V"), ("MS", "%Y%m"), ("MS", "%b-%d-%Y"), ("YS", "%Y")]
)
def test_periods_tell_the_time(file, rng, step, form):
    dates = pd.date_range("1990-01-01", periods=60, freq=step)
    times = opened(table(file, period=dates.strftime(form), x=rng.random(60), y=rng.random(60))).times
    np.testing.assert_allclose(times["period"], (dates - pd.Timestamp(0)).days, atol=1.5)


def test_latest_rows_of_one_class_draw_a_warning(file, rng):
    y = np.where((ROWS < 90) & (ROWS % 3 == 0), "fraud", "fine")
    path = table(file, date=pd.date_range("2020-01-01", periods=120), x=rng.random(120), y=y)
    assert "have the class 'fine'" in make(path, validation_ratio=0.1).findings_.warnings[0]


@pytest.mark.parametrize("fold", [1, 2, 3])
def test_each_of_three_groups_can_be_a_fold(file, rng, fold):
    path = table(file, subject=ROWS % 3, x=rng.random(120), y=ROWS % 2)
    members = make(path, group_column="subject", validation_ratio=0.1, fold=(fold, 3)).schedule_.members
    assert sorted(tuple(set(each % 3)) for each in members) == [(0,), (1,), (2,)]


def test_a_list_of_test_images_does_not_replace_class_folders(tmp_path, file, rng):
    for folder in ("train/cat", "train/dog", "test"):
        for number in range(3):
            save(tmp_path / folder / f"{number}.png", rng.integers(0, 256, (8, 8, 3), np.uint8))
    file("file,kind\n0.png,cat\n1.png,cat\n2.png,cat\n", "answers.csv")
    with pytest.raises(LoaderError, match=r"ignore_files=\['answers.csv'\]"):
        describe(tmp_path)
    assert describe(tmp_path, ignore_files="answers.csv").class_lengths == (0, 0, 6)


def test_a_target_that_is_no_number_is_named(rng):
    data = describe({"x_train": rng.random((4, 2)), "y_train": np.array([0.5, 1, np.nan, 2], np.float16)})
    assert data.notes == ("The target of sample 2 of x_train is NaN or infinite.",)
