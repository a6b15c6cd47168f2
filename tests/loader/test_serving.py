import copy
import pickle

import numpy as np
import pytest

from tests.loader.helpers import assert_same_batches, images, make, one_epoch, rank_of, serve
from tests.support import assert_close, device_for, poison
from veles_lite import prng
from veles_lite.config import root
from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.loader import (
    TEST,
    TRAIN,
    VALID,
    ArrayLoader,
    Cutout,
    FullBatchLoader,
    Loader,
    Normalize,
    Operation,
    RandomHorizontalFlip,
    RandomTranslate,
    loader_class,
)
from veles_lite.memory import Array

AUGMENTED = [RandomTranslate(1), RandomHorizontalFlip(), Cutout(2), Normalize()]


def with_test_set():
    arrays = images(30)
    x, y = arrays.values()
    return {"x_train": x[10:], "y_train": y[10:], "x_test": x[:10], "y_test": y[:10]}, x, y


@pytest.mark.kernels
@pytest.mark.parametrize("streaming", [False, True])
def test_a_minibatch_is_its_samples_scaled_and_spare_rows_are_blank(device, streaming):
    arrays = images()
    loader = make(arrays, device, streaming=streaming)
    seen = []
    for size in (8, 8, 7):
        poison(loader.minibatch_data, loader.minibatch_labels, loader.minibatch_indices)
        loader.run()
        indices = np.array(loader.minibatch_indices)
        seen += indices[:size].tolist()
        assert loader.minibatch_size == size and loader.minibatch_data.dtype == np.float32
        assert_close(loader.minibatch_data[:size], arrays["x_train"][indices[:size]] / 255, 1e-6)
        assert loader.minibatch_labels.mem.tolist() == [*(indices[:size] % 3), *[-1] * (8 - size)]
        assert (indices[size:] == -1).all() and not loader.minibatch_data[size:].any()
    loader.stop()
    assert sorted(seen) == list(range(23)) != seen


def test_a_plain_minibatch_is_one_launch_from_bytes(ocl_device, monkeypatch):
    loader, launches = make(images(), ocl_device), []
    monkeypatch.setattr(ocl_device, "on_launch", lambda kernel, event: launches.append(kernel.name))
    serve(loader, 6)
    assert launches == ["gather"] * 6
    assert loader._store_.resident.dtype == np.uint8


def test_flags_follow_training_then_validation_and_a_test_pass_moves_nothing():
    arrays, _, _ = with_test_set()
    loader = make(arrays, validation_ratio=0.25)
    assert (loader.class_lengths, loader.minibatches_per_epoch) == ([10, 5, 15], 2)

    def step():
        loader.run()
        flags = ("training", "last_minibatch", "train_ended", "epoch_ended")
        values = [bool(getattr(loader, name)) for name in flags]
        return loader.epoch_number, loader.minibatch_class, loader.minibatch_offset, values

    assert step() == (1, TRAIN, 8, [1, 0, 0, 0])
    loader.begin_test()
    assert [step(), step()] == [(1, TEST, 8, [0, 0, 0, 0]), (1, TEST, 10, [0, 1, 0, 0])]
    assert [step(), step()] == [(1, TRAIN, 15, [1, 1, 1, 0]), (1, VALID, 5, [0, 1, 0, 1])]
    assert step() == (2, TRAIN, 8, [1, 0, 0, 0])


def test_without_validation_the_epoch_ends_with_training():
    loader = make(images())
    serve(loader, 3)
    assert loader.epoch_ended and loader.train_ended
    with pytest.raises(LoaderError, match="no test samples"):
        loader.begin_test()


def test_the_order_depends_on_seed_and_epoch_alone(device):
    def order(loader):
        return np.concatenate(
            [indices for indices, *_ in serve(loader, loader.minibatches_per_epoch)]
        ).tolist()

    loader, other = make(images(), device), make(images(), minibatch_size=5, streaming=True)
    first, second = order(loader), order(loader)
    assert first != second and [order(other), order(other)] == [first, second]
    once = make(images(), device, shuffle_limit=1)
    assert [order(once), order(once)] == [first, first]
    assert order(make(images(), device, shuffle_limit=0)) == list(range(23))
    prng.seed(1)
    assert order(make(images(), device)) != first


def test_the_split_is_stratified_seeded_and_leaves_each_class_in_training():
    labels = np.repeat(["a", "b", "c", "rare"], [100, 60, 39, 1])
    arrays = {"x_train": np.arange(200.0), "y_train": labels}

    def held_out(**settings):
        loader = make(arrays, validation_ratio=0.2, minibatch_size=200, **settings)
        (train, *_), (valid, *_) = serve(loader, 2)
        assert not set(train) & set(valid) and 199 in train
        return valid, len(train)

    valid, trained = held_out()
    assert np.unique(labels[valid], return_counts=True)[1].tolist() == [20, 12, 8] and trained == 160
    assert held_out(train_ratio=0.5)[0].tolist() == valid.tolist() and held_out(train_ratio=0.5)[1] == 80
    prng.seed(1)
    assert held_out()[0].tolist() != valid.tolist()


@pytest.mark.parametrize("streaming", [False, True])
def test_ranks_share_each_minibatch_even_when_one_gets_nothing(device, streaming):
    settings = {"pipeline": AUGMENTED, "streaming": streaming}
    whole = serve(make(images(18), device, **settings), 5)
    loaders = [make(images(18), device, rank_of(rank, 3), **settings) for rank in range(3)]
    shares = [serve(loader, 3) for loader in loaders]
    assert [(one.minibatch_start, one.minibatch_size, one.total_minibatch_size) for one in loaders] == [
        (0, 1, 2),
        (1, 1, 2),
        (2, 0, 2),
    ]
    assert not loaders[2].minibatch_data.mem.any()
    assert {(len(one.minibatch_data), one.max_total_minibatch_size) for one in loaders} == {(3, 8)}
    shares = [share + serve(loader, 2) for share, loader in zip(shares, loaders, strict=True)]
    assert_same_batches(
        [list(map(np.concatenate, zip(*step, strict=True))) for step in zip(*shares, strict=True)], whole
    )


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_resuming_anywhere_gives_the_same_batches(device, threads):
    settings = {"pipeline": AUGMENTED, "validation_ratio": 0.2}
    expected = serve(make(images(), device, **settings), 16)
    first = make(images(), device, rank_of(1, 2), streaming=True, threads=2, **settings)
    resumed = make(images(), device, streaming=True, threads=threads, **settings)
    for done in range(1, 10):
        first.run()
        resumed.run()  # This prefetches batches, which the restored position must discard.
        resumed.set_state(first.get_state())
        assert resumed.epoch_number == first.epoch_number and bool(resumed.training) == bool(first.training)
        assert_same_batches(serve(resumed, 6), expected[done : done + 6])
    first.stop()


def test_state_carries_what_was_fitted(device):
    arrays = {"x_train": np.arange(20.0), "y_train": np.arange(20.0) * 3}
    settings = {
        "targets": "values",
        "normalization_type": "standard",
        "target_normalization_type": "standard",
    }
    first = make(arrays, device, **settings)
    other = make({name: np.append(array, 1e3) for name, array in arrays.items()}, device, **settings)
    other.set_state(first.get_state())
    other.run()
    indices = np.array(other.minibatch_indices)
    expected = (np.where(indices < 20, indices, 1e3) - 9.5) / np.arange(20).std()
    assert_close(other.minibatch_data[:, 0], expected)
    assert_close(other.minibatch_targets[:, 0][indices < 20], expected[indices < 20])
    with pytest.raises(BadFormatError, match="beyond"):
        other.set_state({"next_minibatch": [TRAIN, 1, 64]})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda unit: pickle.loads(pickle.dumps(unit))])
def test_a_copy_goes_on_where_the_loader_stood(duplicate):
    loader = make(images(), device_for("cpu"), pipeline=AUGMENTED, streaming=True)
    loader.run()
    twin = duplicate(loader)
    twin.initialize(device=device_for("cpu"))
    assert_same_batches(serve(twin, 4), serve(loader, 4))


@pytest.mark.kernels
@pytest.mark.parametrize("precision", ["float", "double"])
def test_targets_may_be_wider_than_samples(device, precision, rng):
    root.common.engine.precision_type = precision
    x, y = rng.normal(size=(11, 2)), rng.normal(size=(11, 5))
    loader = make({"x_train": x, "y_train": y}, device, targets="values")
    indices, data, labels = serve(loader, 2)[1]
    assert (loader.targets_shape, loader.class_names, labels.tolist()) == ((5,), None, [-1] * 3)
    assert_close(data, x[indices])
    assert_close(loader.minibatch_targets, np.concatenate([y[indices], np.zeros((5, 5))]))


def test_an_autoencoder_needs_no_labels():
    loader = make({"x_train": images()["x_train"]}, targets="input")
    assert loader.minibatch_targets is loader.minibatch_data and loader.targets_shape == (5, 6, 3)


def test_raw_samples_are_found_by_minibatch_indices(device):
    arrays, x, _ = with_test_set()
    loader = make(arrays, device, validation_ratio=0.2, pipeline=AUGMENTED)
    np.testing.assert_array_equal(loader.raw_samples([29, 0, 12]), x[[29, 0, 12]])
    with pytest.raises(BadFormatError, match="no sample -1"):
        loader.raw_samples([-1])


def test_data_that_does_not_fit_the_device_streams_by_itself(monkeypatch):
    device = device_for("cpu")
    resident = make(images(400), device)
    monkeypatch.setattr(device, "memory", 100_000)
    streamed = make(images(400), device)
    assert streamed.is_streaming and not resident.is_streaming
    assert_same_batches(serve(streamed, 3), serve(resident, 3))


class Squares(Loader):
    MAPPING = "squares"

    def load_data(self):
        self.class_lengths = [0, 0, 10]

    def create_minibatch_data(self):
        self.minibatch_data.reset(np.zeros((self.max_minibatch_size, 1), np.float32))

    def fill_minibatch(self):
        for row, index in enumerate(self.minibatch_indices[: self.minibatch_size]):
            self.minibatch_data[row] = index**2
            self.raw_minibatch_labels[row] = "odd" if index % 2 else "even"


def test_a_subclass_of_loader_fills_its_own_minibatches(device):
    settings = {"minibatch_size": 4, "validation_ratio": 0, "normalization_type": "range_linear"}
    loader = loader_class("squares")(None, **settings)
    loader.initialize(device=device)
    data, labels = one_epoch(loader)
    assert_close(data[:, 0], np.arange(10) ** 2 / 40.5 - 1)
    assert labels.tolist() == [0, 1] * 5 and loader.class_names == ["even", "odd"]
    served = np.array(loader.minibatch_data)
    assert loader.raw_samples([3, 9]).tolist() == [[9], [81]] and loader.minibatch_size == 2
    assert (loader.minibatch_data.mem == served).all() and not served[2:].any()
    assert_close(loader.preprocessing.transform([[81.0]]), [[1]])


class Computed:
    shape, dtype = (10, 2), np.dtype(np.float32)

    def __getitem__(self, indices):
        return np.stack([indices, -indices], 1)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_subclass_of_full_batch_loader_only_loads(device, lazy):
    class Mine(FullBatchLoader):
        def load_data(self):
            self.class_lengths[TRAIN] = 10
            self.original_data = Computed() if lazy else Array(Computed()[np.arange(10)].astype(np.float32))
            self.original_labels = [7, 3] * 5

    loader = Mine(None, minibatch_size=4, validation_ratio=0)
    loader.initialize(device=device)
    data, labels = one_epoch(loader)
    assert data.tolist() == [[n, -n] for n in range(10)] and labels.tolist() == [1, 0] * 5
    assert loader.class_names == ["3", "7"] and loader.is_streaming == lazy


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"minibatch_size": 0}, "minibatch_size"),
        ({"validation_ratio": 1}, "validation_ratio"),
        ({"targets": "label"}, "'labels'"),
        ({"normalisation_type": "none"}, "'normalization_type'"),
        ({"normalization_type": "standart"}, "'standard'"),
        ({"normalization_type": "linear", "normalization_parameters": {"intervall": (0, 1)}}, "'interval'"),
        ({"targets": "values", "target_normalization_type": "linear"}, "cannot be undone"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        make(images(), **settings)


def test_only_declared_loaders_and_operations_promise_the_same_samples_in_each_epoch():
    class Unchanged(ArrayLoader):
        pass

    class Reloading(ArrayLoader):
        def load_data(self):
            super().load_data()

    class Undeclared(Operation):
        def generate_code(self):
            return lambda batch, destination, context: batch

    def repeats(kind, *pipeline):
        loader = kind(None, arrays=images(), pipeline=pipeline)
        loader.initialize(device=device_for("numpy"))
        return loader.repeats_its_samples()

    assert repeats(Unchanged, "normalize") and not repeats(Reloading)
    assert not repeats(ArrayLoader, "random_horizontal_flip") and not repeats(ArrayLoader, Undeclared())
