"""The validation split does not leak: it goes by time, by group, by recording, or as a stored run had it."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array, csgraph

from tests.loader.helpers import images, make
from tests.snapshots.support import new_run, trained
from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader import TEST, TRAIN, VALID, pack
from veles_lite.loader.splitting import merge_groups
from veles_lite.snapshots import resume, save_snapshot
from veles_lite.snapshots.container import read
from veles_lite.snapshots.restore import resuming_data


class Outcome(NamedTuple):
    members: list[np.ndarray]
    facts: str
    warnings: list[str]


def split_of(source, **reading):
    loader = make(source, **{"validation_ratio": 0.1} | reading)
    return Outcome(loader.schedule_.members, " ".join(loader.findings_.facts), loader.findings_.warnings)


def dated(path, hours, rng):
    stamps = np.datetime64("2021-03-01T00:00") + np.asarray(hours) * np.timedelta64(1, "h")
    rows = (f"{stamp},{rng.normal():.4f},{rng.normal():.4f}\n" for stamp in stamps)
    path.write_text("time,wind,load\n" + "".join(rows))
    return path


ORDERS = {
    "rising": np.arange(200),
    "falling": np.arange(200)[::-1],
    "several rows an hour": np.repeat(np.arange(50), 4),
    "one shop after the other": np.tile(np.arange(50), 4),
}


@pytest.mark.parametrize("order", ORDERS)
def test_rows_in_the_order_of_their_dates_validate_on_the_latest(tmp_path, rng, order):
    hours = ORDERS[order]
    path = dated(tmp_path / "load.csv", hours, rng)
    pack(path, tmp_path / "pack")
    for source in (path, tmp_path / "pack"):
        members, facts, warnings = split_of(source, targets="values")
        assert len(members[VALID]) == 20 and hours[members[VALID]].min() > hours[members[TRAIN]].max()
        assert "in the order of 'time'" in facts and "split='random'" in facts and not warnings
    members, facts, _ = split_of(path, targets="values", split="random")
    assert hours[members[VALID]].min() < np.median(hours) and "order" not in facts


def test_shuffled_dates_are_split_by_time_only_on_request(tmp_path, rng):
    path = dated(tmp_path / "load.csv", hours := rng.permutation(200), rng)
    assert hours[split_of(path, targets="values").members[VALID]].min() < 100
    assert sorted(hours[split_of(path, targets="values", split="time").members[VALID]]) == list(
        range(180, 200)
    )


def test_without_dates_the_order_of_the_samples_is_the_time():
    assert split_of(images(30), split="time").members[VALID].tolist() == [27, 28, 29]
    with pytest.raises(ConfigError, match="'split' of ArrayLoader must be 'random' or 'time'"):
        split_of(images(30), split="date")


def test_a_fold_in_time_learns_only_from_its_past(tmp_path, rng):
    path = dated(tmp_path / "load.csv", np.arange(200), rng)
    for fold in (1, 2, 3):
        test, valid, train = split_of(path, targets="values", fold=(fold, 3)).members
        assert test.tolist() == list(range(50 * fold, 50 * fold + 50))
        assert [*train, *valid] == list(range(50 * fold))


def test_a_class_that_comes_too_late_draws_a_warning():
    arrays = images(30) | {"y_train": [0, 1] * 14 + [2, 2]}
    assert "has the class '2'" in split_of(arrays, split="time").warnings[0]


@pytest.mark.parametrize("are_pure", [False, True])
@pytest.mark.parametrize("fold", [None, (2, 4)])
def test_groups_stay_on_one_side(rng, are_pure, fold):
    groups = rng.integers(0, 30, 300)
    labels = groups % 3 if are_pure else rng.integers(0, 3, 300)
    names = [f"patient {number}" for number in groups]
    members, facts, _ = split_of(images(300) | {"y_train": labels, "groups_train": names}, fold=fold)
    assert sum(len(set(groups[each])) for each in members) == 30 and "30 groups" in facts
    assert 12 <= len(members[VALID]) <= 45 and set(labels[members[VALID]]) == {0, 1, 2}


def test_groups_that_cannot_be_split_or_are_shared_are_told():
    arrays = images(30) | {"groups_train": np.arange(30) % 3}
    with pytest.raises(LoaderError, match=r"Of 3 groups, none can be held out.*validation_ratio=0"):
        split_of(arrays)
    test = {"x_test": arrays["x_train"][:3] // 2, "y_test": [0, 1, 2], "groups_test": [2, 3, 4]}
    assert "1 shares a group with the training set" in split_of(arrays | test, validation_ratio=0).warnings[0]
    with pytest.raises(LoaderError, match="a group for each of 30 samples"):
        split_of(arrays | {"groups_train": [1, 2]})


def windows(rng, recordings, steps, stride, channels=(3,)):
    """Shuffled windows of 24 steps, with the recording and the first step of each."""
    walks = np.cumsum(rng.standard_normal((recordings, steps, *channels)), 1).round(3)
    origins = rng.permutation(
        [(n, start) for n in range(recordings) for start in range(0, steps - 23, stride)]
    )
    x = np.array([walks[n, start : start + 24] for n, start in origins])
    return {"x_train": x, "y_train": origins[:, 0] % 2}, *origins.T


@pytest.mark.parametrize("stride", [1, 12])
@pytest.mark.parametrize("layout", ["NTC", "NCT", None, "rows"])
def test_windows_of_one_recording_stay_together(rng, layout, stride):
    arrays, recordings, _ = windows(rng, 20, 72, stride, () if layout == "rows" else (3,))
    if layout == "NCT":
        arrays["x_train"] = arrays["x_train"].swapaxes(1, 2)
    members, facts, _ = split_of(arrays, layout=None if layout == "rows" else layout)
    assert len(members[VALID]) and set(recordings[members[VALID]]).isdisjoint(recordings[members[TRAIN]])
    assert "overlapping windows of 20 recordings" in facts


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("fold", [None, (2, 3)])
def test_a_few_long_recordings_are_cut_in_time_with_a_gap(rng, count, fold):
    arrays, recordings, starts = windows(rng, count, 600, 2)
    members = split_of(arrays | {"y_train": starts * 1.0}, layout="NTC", targets="values", fold=fold).members
    for recording in range(count):
        test, valid, train = (starts[each][recordings[each] == recording] for each in members)
        assert valid.min() - train.max() == 24 and (not fold or test.min() - valid.max() == 24)


def test_windows_that_a_given_test_set_shares_draw_a_warning(rng):
    x, y = windows(rng, 6, 72, 4)[0].values()
    arrays = {"x_train": x[8:], "y_train": y[8:], "x_test": x[:8], "y_test": y[:8]}
    assert "8 share a recording with the training set" in split_of(arrays, layout="NTC").warnings[0]


@pytest.mark.parametrize("kind", ["noise", "at rest", "bits", "tokens", "one wave"])
def test_samples_that_agree_by_chance_are_no_windows(rng, kind):
    x = {
        "noise": rng.standard_normal((400, 24)).round(1),
        "at rest": np.pad(rng.standard_normal((400, 8)), ((0, 0), (12, 12))),
        "bits": rng.integers(0, 2, (400, 24)),
        "tokens": rng.zipf(1.5, (400, 24)).clip(max=50),
        "one wave": np.array([np.roll(np.sin(np.arange(24) * np.pi / 12), n) for n in range(24)]),
    }[kind]
    assert "windows" not in split_of({"x_train": x, "y_train": np.arange(len(x)) % 2}, layout="NTC").facts


@settings(max_examples=40, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 25)), min_size=1, max_size=40))
def test_joined_keys_are_the_connected_components(pairs):
    one, other = np.array(pairs).T
    links = coo_array((np.ones(len(one)), (one, other + 26)), shape=(52, 52))
    expected, keys = csgraph.connected_components(links, directed=False)[1][one], merge_groups(one, other)
    assert np.array_equal(keys[:, None] == keys, expected[:, None] == expected)


def test_fills_and_categories_come_from_the_training_rows_alone(tmp_path):
    def served(late):
        rows = [f"{'' if n == 5 else n * 7 % 11},{'ab'[n % 2]},{n % 3}" for n in range(36)]
        (path := tmp_path / "t.csv").write_text("\n".join(["size,town,kind", *rows, *late]))
        loader = make(path, validation_ratio=0.1, split="time", shuffle_limit=0)
        return np.concatenate([np.array(batch) for batch, _ in loader])

    assert np.array_equal(served(["0,a,1", "1,b,2"] * 2), served(["900,c,1", "800,d,2"] * 2))


def saved(workflow, path):
    save_snapshot(trained(workflow), path)
    return read(path)


def test_training_on_after_samples_were_added_validates_on_none_that_were_learnt(tmp_path, caplog):
    x, y = images(90, (6, 6, 2)).values()
    first = new_run(epochs=1, arrays={"x_train": x[30:], "y_train": y[30:]})
    data, learnt = saved(first, tmp_path / "a.safetensors").data, 30 + first.loader.schedule_.members[TRAIN]
    for count in (15, 0):  # The second time, the first run's samples are still known.
        again = new_run(epochs=1, arrays={"x_train": x[count:], "y_train": y[count:]})
        again.loader.continue_after(data)
        data = saved(again, tmp_path / "b.safetensors").data
        _, valid, train = (count + each for each in again.loader.schedule_.members)
        assert len(valid) >= 15 and not set(valid) & set(learnt)
        learnt = np.union1d(learnt, train)
    assert "flatter" not in caplog.text
    for earlier in ({**data, "trained": None}, {**data, "read_as": "otherwise"}):
        caplog.clear()
        again.loader.continue_after(earlier)
        again.initialize()
        assert "may have been trained on some that are now held out" in caplog.text


@pytest.mark.parametrize("is_initialized", [False, True])
def test_a_resumed_run_has_the_stored_split(tmp_path, is_initialized):
    arrays = images(60, (6, 6, 2))
    first = new_run(epochs=1, arrays=arrays | {"groups_train": np.arange(60) // 6})
    saved(first, path := tmp_path / "a.safetensors")
    resumed = new_run(epochs=2, arrays=arrays)
    if is_initialized:
        resumed.initialize(device=first.loader.device)
    resume(resumed, path, device=first.loader.device)
    assert resumed.loader.schedule_.members[VALID].tolist() == first.loader.schedule_.members[VALID].tolist()


def test_a_resumed_run_does_not_claim_a_split_that_it_lacks(tmp_path):
    arrays = images(60, (6, 6, 2))
    with resuming_data(saved(new_run(epochs=1, arrays=arrays), tmp_path / "a.safetensors")):
        _, facts, warnings = split_of(arrays | {"groups_train": np.arange(60) // 6}, validation_ratio=0.2)
    assert "groups" not in facts and "stay split as in the stored run" in warnings[0]


def test_a_run_without_a_stored_split_goes_on_at_random(tmp_path, rng, monkeypatch):
    arrays = windows(rng, 20, 72, 12)[0]
    arrays = {name: np.concatenate([array, array[:40]]) for name, array in arrays.items()}
    with monkeypatch.context() as patch:
        patch.setattr("veles_lite.loader.splitting.choosing.find_duplicates", lambda *_: None)
        patch.setattr("veles_lite.loader.splitting.choosing.find_windows", lambda *_: None)
        first = new_run([{"type": "softmax"}], 1, arrays, {"pipeline": [], "layout": "NTC"})
        snapshot = saved(first, tmp_path / "a.safetensors")
    older = {name: snapshot.data[name] for name in ("class_lengths", "class_names", "sample_shape")}
    with resuming_data(dataclasses.replace(snapshot, data=older)):
        members, facts, warnings = split_of(arrays, layout="NTC", validation_ratio=0.2)
    assert members[VALID].tolist() == first.loader.schedule_.members[VALID].tolist()
    assert not len(members[TEST])
    assert "stay split as in the stored run" in warnings[-1] and "windows" not in facts


def test_recordings_of_one_class_each_that_are_cut_in_time_draw_a_warning(rng):
    x = np.array([signal[i : i + 32] for signal in rng.normal(size=(2, 400, 2)) for i in range(0, 368, 8)])
    assert (
        "has one class" in split_of({"x_train": x, "y_train": np.arange(92) // 46}, layout="NTC").warnings[0]
    )
    assert not split_of({"x_train": x, "y_train": np.arange(92) % 2}, layout="NTC").warnings


def visits(patients, days, rng):
    """Return the settings that read a table with a row for each of these patients and days."""
    dates = (np.datetime64("2024-01-01") + np.asarray(days)).astype(str)
    columns = {"patient": patients, "day": dates, "dose": rng.random(len(days)), "y": rng.random(len(days))}
    return {"source": {"x_train": pd.DataFrame(columns)}, "group_column": "patient", "targets": "values"}


def test_groups_in_the_order_of_time_are_split_by_time_only_on_request_and_the_run_says_so(rng):
    reading = visits(np.arange(200) // 10, np.arange(200), rng)
    _, facts, warnings = split_of(**reading)
    assert "order of 'day', but groups are held out at random" in facts and "split='time'" in facts
    assert not warnings and "in the order" not in split_of(**reading, split="random").facts
    members, facts, warnings = split_of(**reading, split="time")
    assert members[VALID].tolist() == list(range(180, 200)) and "stays whole" in facts and not warnings


@pytest.mark.parametrize(
    ("rows", "warning"),
    [(200, "All groups end at the same time, so none"), (199, "190 of the 199 samples are held out")],
)
def test_groups_that_end_together_cannot_be_split_by_time(rng, rows, warning):
    reading = visits(np.arange(rows) // 10, np.arange(rows) % 10, rng)
    assert warning in split_of(**reading, split="time").warnings[0]
