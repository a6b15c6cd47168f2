"""What validation needs of a table: its times and groups, and medians from the training rows alone."""

import numpy as np
import pandas as pd
import pytest

from tests.loader.helpers import images, make, save
from tests.tables.helpers import learnt_from, opened, raw, stored
from veles_lite.error import LoaderError
from veles_lite.loader.formats.base import stored_reader
from veles_lite.loader.formats.dataset import read_all
from veles_lite.loader.stored_run import StoredRun, resuming


def values_of(samples):
    return read_all(samples, np.empty(samples.shape))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("seen", ["2024-01-01", "2024-01-02", "", "2024-01-04"]),
        ("timestamp", [1704067200, 1704153600, "", 1704326400]),
        ("time_ms", [1704067200000, 1704153600000, "", 1704326400000]),
        ("date", [20240101, 20240102, "", 20240104]),
    ],
)
@pytest.mark.parametrize("is_ignored", [False, True])
def test_times_are_days_also_where_the_column_is_no_input(file, tmp_path, name, cells, is_ignored):
    file([f"{name},size,y", *zip(cells, [3, 1, 4, 2], "abab", strict=True)], "train.csv")
    file([f"{name},size,y", (cells[1], 2, "a")], "test.csv")
    dataset = opened(tmp_path, ignore_columns=[name] if is_ignored else [])
    assert list(dataset.times) == [name]
    np.testing.assert_array_equal(dataset.times[name], [19724, 19723, 19724, np.nan, 19726])


def test_groups_are_no_input_and_are_shared_by_the_tables(file, tmp_path):
    file("who,size,y\nann,1,a\nbob,2,b\n,3,a\nann,4,b\nNA,5,b\n", "train.csv")
    file("size,y,who\n1,a,bob\n", "val.csv")
    file("size,y\n1,a\n", "test.csv")
    dataset = opened(tmp_path, group_column="who")
    assert learnt_from(dataset) == ["size"] and dataset.groups.tolist() == [-1, 0, 1, 0, -1, 1, -1]


def test_a_table_of_images_has_groups_and_times_and_accounts_for_unlabelled_ones(file, tmp_path):
    for number, image in enumerate(images(6)["x_train"]):
        save(tmp_path / f"images/{number}.png", image)
    (tmp_path / "images/1.png").write_bytes(b"broken")
    rows = [(f"{n}.png", n // 2, f"2024-01-0{n + 1}", "abab "[n]) for n in range(5)]
    file(["photo,patient,day,label", *rows], "train.csv")
    file("photo\n5.png\n", "test.csv")
    dataset = opened(tmp_path, group_column="patient", skip_corrupt=True)
    assert dataset.groups.tolist() == [0, 1, 1] and dataset.times["day"].tolist() == [19723, 19725, 19726]
    assert any("test.csv is left out" in doubt for doubt in dataset.findings.warnings)


def flats(held_out):
    train = ["1,5,Ulm,2024-01-01,a", "2,,Kiel,2024-01-03,b", "3,7,Ulm,2024-01-09,a", "4,9,Ulm,2024-01-02,b"]
    return ["size,age,town,day,y", *train, *held_out]


def test_a_refit_is_what_the_training_rows_alone_would_give(file):
    held_out = [",100,Rome,,a", "900,200,,2030-01-01,b", "800,300,ULM,2031-01-01,b"]
    whole, alone = opened(file(flats(held_out))), opened(file(flats([])))
    rows = np.array([3, 0, 1, 2])
    samples, reader = whole.refit(rows)
    assert reader == alone.reader != whole.reader
    np.testing.assert_array_equal(values_of(samples)[:4], values_of(alone.samples))
    assert values_of(samples)[4:, :6].tolist() == [
        [3, 100, 0, 0, 0, 19725],
        [900, 200, 0, 0, 0, 21915],
        [800, 300, 0, 0, 1, 22280],
    ]


def test_a_refit_that_changes_no_input_keeps_the_samples(file):
    dataset = opened(file("size,town,y\n1,a,0\n2,b,1\n3,a,0\n50,b,1\n"))
    samples, reader = dataset.refit(np.arange(3))
    assert samples is dataset.samples and (reader.columns[0].fill, reader.columns[0].range) == (2, [1, 3])


def test_an_autoencoder_keeps_its_outputs(file):
    dataset = opened(file(flats([",100,Rome,,a"])), "input")
    samples, reader = dataset.refit(np.arange(4))
    assert samples.shape == dataset.samples.shape and reader.columns[1].fill == 7


def test_what_only_held_out_rows_have_draws_no_warning_and_reads_as_in_prediction(file, rng, caplog):
    days = pd.date_range("2024-01-01", periods=40)
    rows = [(f"{day:%F}", rng.random(), "ab"[n % 2], n % 2) for n, day in enumerate(days)]
    path = file(["day,size,town,y", *rows[:-1], (rows[-1][0], "", "new", 1)])
    loader = make(path, validation_ratio=0.1)
    assert not caplog.text and loader.sample_shape == (8,)
    np.testing.assert_array_equal(np.float32(stored(loader).read(path)[1]), np.float32(raw(loader)))


def test_a_stored_run_keeps_its_label_its_counter_and_its_last_row(file):
    rows = [(n // 6, n + 1, n % 5 if n % 3 else -200, n * 7 % 11) for n in range(12)]
    path = file(["label,count,a,b", *rows, np.sum(rows, 0)])
    today = opened(path)
    assert (today.class_lengths[-1], today.reader.label_column, learnt_from(today)) == (
        12,
        "label",
        ["a", "b"],
    )
    names = ["label", "count", "a", "b"]
    earlier = {"kind": "table", "all_columns": names, "columns": names[:3], "categories": [None] * 3}
    earlier = stored_reader(earlier | {"has_header": True, "label_column": "b"})
    with resuming(StoredRun(earlier, "values", [0, 1, 12], None)):
        dataset = opened(path)
        with pytest.raises(LoaderError, match="stored run predicts 'b', and not 'a'"):
            opened(path, label_column="a")
        with pytest.raises(LoaderError, match="stored run learns from 'count'"):
            opened(path, ignore_columns="count")
    assert dataset.refit is None and dataset.reader == earlier
    assert np.c_[values_of(dataset.samples), dataset.answers].tolist() == [
        *map(list, rows),
        list(np.sum(rows, 0)),
    ]
    with resuming(StoredRun(today.reader, "labels", [0, 1, 11], None)):
        np.testing.assert_array_equal(values_of(opened(path).samples), values_of(today.samples))


@pytest.mark.parametrize(
    ("names", "cells"),
    [("year,month,day,hour", "{0.year},{0.month},{0.day},{0.hour}"), ("Date,Time", "{0:%F},{0:%H.%M.%S}")],
)
def test_a_time_in_several_columns_is_one(file, names, cells):
    hours = pd.date_range("2019-12-29", periods=300, freq="7h")
    (days,) = opened(file([f"{names},y", *(f"{cells.format(x)},{x.hour % 2}" for x in hours)])).times.values()
    assert (np.diff(days) > 0).all() and np.abs(days - 18259 - np.arange(300) * 7 / 24).max() < 3
