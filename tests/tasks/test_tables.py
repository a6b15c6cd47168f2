"""Tables with several answers, with weights, and with cases that come back."""

import numpy as np
import pytest

from tests.support import device_for
from tests.tasks.folders import write_table
from veles_lite.error import LoaderError
from veles_lite.loader import TEST, TRAIN, VALID, ArrayLoader, FileLoader, describe, pack

TRUTHS = [[n & 1, n >> 1 & 1] for n in range(60)]


def answers_of(path, **settings):
    summary = describe(path, **settings)
    settings |= {"targets": summary.targets, "target_normalization_type": "none"}
    loader = FileLoader(None, data_path=path, validation_ratio=0, shuffle_limit=0, **settings)
    loader.initialize(device=device_for("numpy"))
    return loader, next(iter(loader))[1].tolist()


@pytest.mark.parametrize(
    "words", ["0/1", "no/yes", "FALSE/TRUE", "N/Y", "0.0/1.0", "/x", "/1", "FALSCH/WAHR"]
)
def test_yes_and_no_as_people_write_them(tmp_path, words):
    words = words.split("/")
    write_table(tmp_path / "t.csv", {"red": lambda red, _: words[red], "blue": lambda _, blue: words[blue]})
    loader, answers = answers_of(tmp_path / "t.csv")
    assert (loader.targets, loader.class_names, answers) == ("tags", ["red", "blue"], TRUTHS)
    assert not describe(tmp_path / "t.csv").notes


@pytest.mark.parametrize(
    ("columns", "settings", "targets", "first"),
    [
        ({"id": 7, "a": 1.5, "b": 2.5}, {}, "values", [1.5, 2.5]),
        ({"width": 1.5, "label": "cat"}, {}, "labels", 0),
        ({"a": 1.5, "b": 2.5, "c": 3.5}, {"label_column": ["c", "a"]}, "values", [3.5, 1.5]),
        ({"a": 1.5, "b": 2.5}, {"label_column": ["a"]}, "values", [1.5]),
    ],
)
def test_what_is_predicted_beside_images(tmp_path, columns, settings, targets, first):
    write_table(tmp_path / "t.csv", {name: lambda red, _, x=x: x * (1 + red) for name, x in columns.items()})
    loader, answers = answers_of(tmp_path / "t.csv", **settings)
    assert (loader.targets, answers[0]) == (targets, first)


def table_with(path, row):
    rows = [f"{n},{'yes' if n % 2 else 'no'},{n % 3 // 2},{n % 4}" for n in range(30)]
    path.write_text("\n".join(["size,red,blue,count", *rows[:9], row, *rows[10:]]))
    return {"label_column": ["red", "blue"], "weight_column": "count"}


def test_weights_are_no_inputs_and_survive_packing(tmp_path):
    settings = table_with(path := tmp_path / "t.csv", "9,yes,0,1")
    pack(path, tmp_path / "pack", **settings)
    for loader, _ in (answers_of(path, **settings), answers_of(tmp_path / "pack")):
        assert loader.sample_shape == (1,) and loader.class_names == ["red", "blue"]
        assert np.allclose(loader.sample_weights.mem * 3, np.arange(30) % 4)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("9,maybe,0,1", "row 11, column 'red': 'maybe' is neither yes nor no"),
        ("9,yes,2,1", "row 11, column 'blue': '2' is neither yes nor no"),
        ("9,yes,0,-1", "weight of .*row 11 is -1"),
        ("9,yes,0,", "weight of .*row 11 is nan"),
        ("9,yes,0,many", "row 11, column 'count': 'many' is not a number"),
    ],
)
def test_a_bad_cell_is_named_by_its_row(tmp_path, row, cause):
    with pytest.raises(LoaderError, match=cause):
        answers_of(tmp_path / "t.csv", **table_with(tmp_path / "t.csv", row))


def test_a_row_with_a_missing_value_is_left_out_with_a_warning(tmp_path):
    summary = describe(tmp_path / "t.csv", **table_with(tmp_path / "t.csv", "9,,0,1"))
    assert summary.class_lengths[TRAIN] == 29 and any(
        "no 'red' to predict: 1 row (11)" in note for note in summary.notes
    )


def members(arrays, **settings):
    loader = ArrayLoader(None, arrays=arrays, **settings)
    loader.initialize(device=device_for("numpy"))
    return loader.schedule_.members


def test_validation_gets_its_share_of_a_rare_tag(rng):
    tags = np.column_stack([rng.random(400) < 0.5, np.arange(400) % 40 == 0])
    valid = members({"x_train": rng.random((400, 3)), "y_train": tags}, targets="tags", validation_ratio=0.2)[
        VALID
    ]
    assert tags[valid, 1].sum() == 2


def test_folds_cover_the_training_set_once_by_class_and_keep_copies_together(rng):
    samples, labels = rng.random((60, 4)).repeat(2, 0), (np.arange(60) % 6 == 0).repeat(2)
    arrays = {"x_train": samples, "y_train": labels, "x_test": samples[:5] + 1, "y_test": labels[:5]}
    folds = [members(arrays, fold=(k, 5)) for k in range(1, 6)]
    assert sorted(np.concatenate([fold[TEST] for fold in folds])) == list(range(5, 125))
    for fold in folds:
        assert sorted(np.concatenate(fold)) == list(range(5, 125)) and labels[fold[TEST] - 5].sum() == 4
        assert len(set((fold[TEST] - 5) // 2)) == 12


def test_cases_that_come_back_with_other_labels_are_no_copies(rng, caplog):
    """Were they kept together by label, a net could validate only by forgetting them."""
    people = rng.random((300, 4)).repeat(5, 0)
    labels = rng.random(1500) < 0.1
    _, valid, train = members({"x_train": people, "y_train": labels})
    known = set(train[~labels[train]] // 5)
    assert np.mean([person in known for person in valid[~labels[valid]] // 5]) > 0.9 and not caplog.records
