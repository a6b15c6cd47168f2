"""What the loader works out for any data: its task and layout, duplicates, aligned targets, and damage."""

import json
import os
import pickle

import numpy as np
import pytest

from tests.loader.helpers import assert_same_batches, images, make, rank_of, serve
from tests.support import assert_close
from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader import (
    TRAIN,
    VALID,
    CenterCrop,
    Cutout,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomTranslate,
    Resize,
    builtin,
    describe,
    pack,
)


def members(loader, kind):
    return loader.schedule_.members[kind]


def tripled(rng, shape=(4,)):
    x, y = rng.normal(size=(100, *shape)), rng.integers(0, 2, 100)
    return {"x_train": np.concatenate([x] * 3), "y_train": np.tile(y, 3)}


@pytest.mark.parametrize(("shape", "targets"), [((4,), "labels"), ((3, 3), "labels"), ((2,), "values")])
def test_copies_stay_on_one_side_of_the_split_and_are_counted(rng, caplog, shape, targets):
    loader = make(tripled(rng, shape), validation_ratio=0.1, targets=targets)
    assert 24 <= loader.class_lengths[VALID] <= 30
    assert not set(members(loader, VALID) % 100) & set(members(loader, TRAIN) % 100)
    assert "Of the 300 samples to train on, 200 are copies" in caplog.text


def test_rows_with_few_possible_values_are_split_like_any_others(caplog):
    loader = make(
        {"x_train": np.eye(30)[np.arange(600) % 30], "y_train": np.arange(600) % 2}, validation_ratio=0.1
    )
    assert (
        len(set(members(loader, TRAIN) % 30)) == 30 and loader.class_lengths[VALID] == 60 and not caplog.text
    )


def test_rows_of_a_few_categories_are_no_copies(caplog):
    rows = np.arange(240)
    x = np.hstack([np.eye(2)[rows % 2], np.eye(3)[rows % 3], np.eye(2)[rows // 6 % 2]])
    loader = make({"x_train": x, "y_train": rows % 2}, validation_ratio=0.2)
    assert len(set(members(loader, TRAIN) % 12)) == 12 and not caplog.text


def test_copies_in_a_given_test_set_are_counted(caplog):
    x, y = images(20).values()
    make({"x_train": x[:15], "y_train": y[:15], "x_test": x[12:], "y_test": y[12:]})
    assert "Of the 8 samples for testing, 3 are copies of training samples" in caplog.text


def test_a_resume_on_other_data_draws_a_warning(caplog):
    x, y = images().values()
    state = make({"x_train": x, "y_train": y}).get_state()
    for arrays, differs in (((x, y), False), ((x, (y + 1) % 3), True), ((x[::-1], y), True)):
        caplog.clear()
        make(dict(zip(("x_train", "y_train"), arrays, strict=True))).set_state(state)
        assert ("not those that the stored run had" in caplog.text) == differs


@pytest.mark.parametrize(
    ("count", "size", "sizes"),
    [
        (65, 32, [32, 17, 16]),
        (66, 32, [32, 17, 17]),
        (65, 64, [33, 32]),
        (72, 32, [32, 32, 8]),
        (9, 4, [4, 3, 2]),
    ],
)
def test_a_tiny_last_minibatch_shares_with_the_one_before(device, count, size, sizes):
    loader = make(images(count), device, minibatch_size=size, streaming=True)
    batches = serve(loader, 2 * len(sizes))
    assert [len(indices) for indices, *_ in batches] == 2 * sizes == 2 * [len(x) for x, _ in loader]
    assert sorted(np.concatenate([indices for indices, *_ in batches[: len(sizes)]])) == list(range(count))
    ranks = [make(images(count), device, rank_of(rank, 2), minibatch_size=size) for rank in range(2)]
    for step, expected in enumerate(batches):
        for rank in ranks:
            rank.set_state(rank.get_state())
        assert_same_batches(
            [list(map(np.concatenate, zip(*(serve(r, 1)[0] for r in ranks), strict=True)))], [expected]
        )
        assert bool(ranks[0].train_ended) == (step % len(sizes) == len(sizes) - 1)


@pytest.mark.parametrize("channels", [(), (1,)])
@pytest.mark.parametrize(
    "pipeline",
    [
        [RandomHorizontalFlip()],
        [RandomTranslate(2), RandomHorizontalFlip()],
        [Resize(10), RandomTranslate(1), CenterCrop(6)],
        [RandomResizedCrop(5), RandomHorizontalFlip()],
    ],
    ids=["flip", "translate", "crop", "resized crop"],
)
def test_targets_that_are_images_move_with_their_images(device, rng, pipeline, channels):
    x = rng.normal(size=(11, 8, 8)).astype(np.float32)
    arrays = {"x_train": x, "y_train": 2 * x.reshape(*x.shape, *channels)}
    loader = make(arrays, device, targets="values", pipeline=pipeline, validation_ratio=0.2, minibatch_size=6)
    for kind in (TRAIN, TRAIN, VALID):
        for data, targets in loader.batches(kind):
            assert targets.shape == (*data.shape[:3], *channels)
            assert_close(targets.reshape(data.shape), 2 * data)


def test_moved_targets_are_normalised_but_not_painted_over(device, rng):
    x = rng.integers(1, 256, (8, 6, 6, 1), np.uint8)
    settings = {"pipeline": [RandomTranslate(1), Cutout(2, 255)], "target_normalization_type": "standard"}
    loader = make(
        {"x_train": x, "y_train": x.astype(float)},
        device,
        targets="values",
        normalization_type="none",
        **settings,
    )
    ((data, targets),) = loader
    differs = np.abs(loader.target_normalizer.denormalize(targets) - data) > 0.01
    assert (data[differs] == 255).all() and 24 < differs.sum() <= 32


def test_targets_of_another_size_are_flipped_or_refused_and_others_stay(rng):
    x = rng.normal(size=(8, 6, 6, 1))
    arrays = {"x_train": x, "y_train": x.repeat(2, 1).repeat(2, 2)}
    ((data, targets),) = make(arrays, targets="values", pipeline=[RandomHorizontalFlip()])
    assert_close(targets[:, ::2, ::2], data)
    with pytest.raises(ConfigError, match="away from their targets"):
        make(arrays, targets="values", pipeline=[RandomTranslate(1)])
    for y, pipeline in ((x, [Resize(3)]), (x[:, :2, :2, 0], [RandomHorizontalFlip(1)])):
        ((_, targets),) = make(
            {"x_train": x, "y_train": y}, targets="values", pipeline=pipeline, shuffle_limit=0
        )
        assert_close(targets, y.astype(np.float32))


@pytest.mark.parametrize(
    ("shape", "sample", "other_layout"),
    [((1, 100, 6), (100, 6, 1), "NHWC"), ((4, 9, 9), (4, 9, 9), "NCHW"), ((3, 9, 9), (9, 9, 3), None)],
)
def test_a_guess_at_the_layout_is_reported(shape, sample, other_layout):
    summary = describe(arrays := images(6, shape))
    assert summary.sample_shape == sample
    if other_layout:
        (warning,) = summary.notes
        assert f"set layout='{other_layout}'" in warning
    else:
        assert "set layout=" in "".join(summary.facts) and not summary.notes
    assert not describe(arrays, layout="NHWC").notes


@pytest.mark.parametrize(
    ("y", "targets"),
    [
        (300 + np.arange(1000) % 256, "values"),
        (np.arange(1000) % 100, "labels"),
        (np.arange(1000) % 3 * 7, "labels"),
    ],
)
def test_whole_numbers_in_arrays_are_classes_only_if_few_or_counted(y, targets):
    assert describe({"x_train": np.arange(1000.0), "y_train": y}).targets == targets


@pytest.mark.parametrize("source", ["data.npz", "mapped"])
def test_arrays_under_other_names_are_used_or_named(tmp_path, source):
    x, y = images(12).values()
    arrays = {
        "x_train": x[:6],
        "y_train": y[:6],
        "x_dev": x[6:8],
        "y_dev": y[6:8],
        "test_x": x[8:],
        "test_y": y[8:],
    }
    arrays["x_extra"] = x
    np.savez(tmp_path / "data.npz", **arrays)
    (tmp_path / "mapped").mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / "mapped" / name, array)
    with pytest.raises(LoaderError, match=r"ignore_files=\['x_extra"):
        describe(tmp_path / source)
    summary = describe(tmp_path / source, ignore_files="x_extra*")
    assert summary.class_lengths == (4, 2, 6) and not summary.notes


@pytest.fixture
def packed(tmp_path):
    np.savez(tmp_path / "data.npz", **images(200))
    pack(tmp_path / "data.npz", tmp_path / "pack")
    return tmp_path / "pack"


@pytest.mark.parametrize("name", ["samples.npy", "answers.npy"])
def test_damage_to_a_pack_is_found(packed, name):
    np.load(packed / name, "r+")[100] = 0
    with pytest.raises(LoaderError, match="pack is damaged"):
        make(packed)
    manifest = json.loads((packed / "pack.json").read_text())
    for added in ("checksum", "findings", "answer_source"):  # A pack need not have these.
        del manifest[added]
    (packed / "pack.json").write_text(json.dumps(manifest))
    assert make(packed).total_samples == 200


def test_a_pack_that_is_cut_short_in_use_is_named_or_does_no_harm(packed, device):
    streamed, default = make(packed, device, streaming=True, threads=0), make(packed, device)
    expected = serve(streamed, 25)
    os.truncate(packed / "samples.npy", 0)
    for loader in (streamed, default):
        if loader.is_streaming:
            with pytest.raises(LoaderError, match=r"samples\.npy was cut short"):
                serve(loader, 25)
        else:
            assert_same_batches(serve(loader, 25), expected)


def test_a_summary_spares_reading_again_if_the_settings_are_the_same(tmp_path, monkeypatch):
    (path := tmp_path / "t.csv").write_text("a,b,y\n1,2,0\n3,5,1\n1,1,0\n4,4,1\n")
    opened, open_dataset = [], builtin.open_dataset
    monkeypatch.setattr(builtin, "open_dataset", lambda *given: opened.append(1) or open_dataset(*given))
    assert pickle.loads(pickle.dumps(summary := describe(path))) == summary
    assert make(path, summary=summary).sample_shape == (2,) and not opened
    assert make(path, summary=describe(path), ignore_columns="a").sample_shape == (1,) and opened
