"""Reading a CSV file, against ``pandas.read_csv``.

Our side is the whole of a run's reading. Unlike the peer, it also finds the dialect and the header, looks for
totals, sentinels and IDs, fits medians and categories, and encodes the samples.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import Row, Work, compare
from veles_lite.backends import OpenCLDevice
from veles_lite.loader.formats import open_dataset
from veles_lite.loader.formats.dataset import Dataset, read_all
from veles_lite.loader.formats.options import Settings


def rows(device: OpenCLDevice) -> Iterator[Row]:
    # Each case has a title, a table, the format of its numbers and a target.
    cases = (
        ("300,000 x 20 numbers", _numbers(300_000, 20), "%.4f", 0.3),
        ("50,000 x 20 long numbers", _numbers(50_000, 20), None, None),
        ("200,000 x 9 mixed", _mixed(200_000), None, 0.3),
        ("300 x 9 mixed", _mixed(300), None, 0.3),
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for title, frame, number_format, target in cases:
            frame.to_csv(path, index=False, float_format=number_format)
            _require_same_table(title, _read(path), pd.read_csv(path, float_precision="round_trip"))
            peers = {"pandas": Work(lambda: pd.read_csv(path))}
            yield compare(
                f"Reading a CSV, {title}", Work(lambda: _read(path)), peers, target=target, rounds=5
            )


def _read(path: Path) -> Dataset:
    return open_dataset(path, Settings({}), "labels")


def _numbers(count: int, width: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(count, width))).add_prefix("x")
    return frame.assign(label=random.integers(0, 3, count))


def _mixed(count: int) -> pd.DataFrame:
    """Return numbers, categories and dates, with missing values and with texts that need quotes."""
    random = np.random.default_rng(0)
    income = random.lognormal(10, 1, count).round(2)
    columns = {
        "age": random.integers(18, 90, count),
        "income": np.where(random.random(count) < 0.1, np.nan, income),
        "town": random.choice(["Paris, TX", "New York", "Zürich", 'The "Hub"', ""], count),
        "job": random.choice(["clerk", "smith", "self-employed", "NA"], count),
        "height": random.normal(170, 9, count).round(1),
        "children": random.poisson(2, count),
        "score": random.normal(size=count).round(5),
        "joined": np.datetime64("2020-01-01") + random.integers(0, 900, count),
        "owner": random.choice(["yes", "no"], count),
    }
    return pd.DataFrame(columns | {"label": random.choice(["good", "bad"], count)})


def _require_same_table(title: str, dataset: Dataset, frame: pd.DataFrame) -> None:
    """Stop unless every column was read exactly as pandas has it."""
    samples = read_all(dataset.samples, np.empty(dataset.samples.shape))
    columns = dataset.reader.columns
    ours = pd.DataFrame(samples, columns=[name for column in columns for name in column.inputs()])
    is_same = [column.name for column in columns] == list(frame.columns[:-1])
    for column in columns:
        theirs = frame[column.name]
        if column.kind == "category":
            is_same &= all(
                (ours[f"{column.name}={x}"] == (theirs.fillna("") == x)).all() for x in column.categories
            )
            continue
        if column.kind == "date":
            theirs = (pd.to_datetime(theirs) - pd.Timestamp(0)).dt.days
        is_same &= (ours[column.name] == theirs.fillna(column.fill)).all()
    if not is_same:
        raise SystemExit(f"{title}: the two sides differ, so their times cannot be compared.")
