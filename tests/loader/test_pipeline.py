"""The operations of a loader's pipeline, on the host and on a device."""

import threading
import time
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from tests.loader.helpers import assert_same_batches, images, make, one_epoch, serve
from tests.support import assert_close, device_for
from veles_lite import prng
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader import (
    VALID,
    AllocationQuery,
    CenterCrop,
    Convert,
    Cutout,
    Normalize,
    Operation,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomTranslate,
    Resize,
    ToDevice,
    ToLayout,
    ToTensor,
    View,
    loader_class,
)

X = images(11, (6, 7, 3))["x_train"]


def run_pipeline(operations, device, x=X, **settings):
    """Return one epoch of `x` after `operations`, and check that a short batch's spare rows are zero."""
    arrays = {"x_train": x, "y_train": np.arange(len(x)) % 2}
    loader = make(arrays, device, **{"pipeline": operations, "normalization_type": "none", **settings})
    data = one_epoch(loader)[0]
    assert not loader.minibatch_data[loader.minibatch_size :].any()
    return data


def draws(name, epoch=1):
    """Return the random numbers that the first operation of the type `name` gets for each sample."""
    return prng.uniform(prng.stream_key("pipeline", name, 1), epoch, 0, 8 * len(X)).reshape(-1, 8)


def pillow_resize(image, size, box=None):
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in image.transpose(2, 0, 1))
    return np.stack([plane.resize(size[::-1], Image.Resampling.BILINEAR, box) for plane in planes], 2)


@pytest.mark.kernels
def test_translation_flip_and_cutout_match_a_plain_loop(device):
    expected = np.empty((len(X), 6, 7, 3))
    moves, flips, cutouts = map(draws, ("random_translate", "random_horizontal_flip", "cutout"))
    for n, y, x in np.ndindex(expected.shape[:3]):
        column = 6 - x if flips[n, 0] < 0.5 else x
        from_y, from_x = y + int(moves[n, 0] * 5) - 2, column + int(moves[n, 1] * 5) - 2
        expected[n, y, x] = X[n, from_y, from_x] if 0 <= from_y < 6 and 0 <= from_x < 7 else (1, 2, 3)
        if 0 <= y - int(cutouts[n, 0] * 5) < 2 and 0 <= x - int(cutouts[n, 1] * 5) < 3:
            expected[n, y, x] = 9
    operations = [RandomTranslate(2, fill=(1, 2, 3)), RandomHorizontalFlip(), Cutout((2, 3), 9)]
    np.testing.assert_array_equal(run_pipeline(operations, device), expected)
    np.testing.assert_array_equal(run_pipeline([*operations, ToDevice()], device), expected)
    np.testing.assert_array_equal(
        run_pipeline([Convert("float32"), *operations], device, minibatch_size=3), expected
    )


@pytest.mark.kernels
@pytest.mark.parametrize("names", ["t", "f", "ft", "ftf"])
def test_moves_merged_into_the_gather_give_the_same_batches(ocl_device, names):
    known = {"t": RandomTranslate(3, fill=7), "f": RandomHorizontalFlip(0.6)}
    settings = {
        "pipeline": [known[name] for name in names],
        "normalization_type": "none",
        "targets": "values",
    }
    merged, plain = make(images(11), ocl_device, **settings), make(images(11), **settings)
    assert_same_batches(serve(merged, 4), serve(plain, 4))
    np.testing.assert_array_equal(merged.minibatch_targets, plain.minibatch_targets)
    np.testing.assert_array_equal(merged.minibatch_data, plain.minibatch_data)


@pytest.mark.parametrize("channels", [1, 3])
def test_large_batches_get_kernels_of_their_own_shape(channels):
    x = images(40, (32, 37, channels))["x_train"]
    operations = [RandomTranslate(4), RandomHorizontalFlip(), Cutout(8)]
    expected = run_pipeline(operations, None, x, minibatch_size=32)
    np.testing.assert_array_equal(run_pipeline(operations, device_for("cpu"), x, minibatch_size=32), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("size", [(2, 3), (9, 8), (3, 12)])
def test_resize_matches_pillow(device, size):
    expected = np.stack([pillow_resize(image, size) for image in X])
    assert_close(run_pipeline([Convert("float32"), Resize(size)], device), expected)
    assert np.abs(run_pipeline([Resize(size)], device) - expected).max() <= 0.501


@pytest.mark.kernels
def test_random_resized_crop_matches_pillow_on_the_drawn_box(device):
    expected = []
    for image, (share, shape, down, across, *_) in zip(
        X, draws("random_resized_crop").astype(float), strict=True
    ):
        area = (0.3 + 0.7 * share) * 42
        width = min(max((area * 0.5 * 4**shape) ** 0.5, area / 6), 7)
        top, left = down * max(6 - area / width, 0), across * (7 - width)
        expected.append(pillow_resize(image, (4, 3), (left, top, left + width, min(top + area / width, 6))))
    crop = RandomResizedCrop((4, 3), scale=(0.3, 1), ratio=(0.5, 2))
    assert_close(run_pipeline([Convert("float32"), crop], device), expected)


@pytest.mark.kernels
def test_crop_layout_view_and_conversion(device):
    np.testing.assert_array_equal(run_pipeline([CenterCrop((2, 5))], device), X[:, 2:4, 1:6])
    planes = run_pipeline([ToLayout("NCHW"), View(shape=[-1])], device)
    np.testing.assert_array_equal(planes, X.transpose(0, 3, 1, 2).reshape(11, -1))
    per_plane = run_pipeline([ToLayout("NCHW"), Normalize([1, 2, 3], 2), ToLayout("NHWC")], device)
    np.testing.assert_array_equal(per_plane, (X - np.array([1, 2, 3])) / 2)
    floats = np.array([[-3, 0.49, 0.5, 254.6, 300]] * 3, np.float32)
    assert run_pipeline([Convert("uint8")], device, floats)[0].tolist() == [0, 0, 1, 255, 255]
    np.testing.assert_array_equal(run_pipeline([View("float32")], device, floats.view(np.uint8)), floats)


def test_random_operations_change_with_the_epoch_and_rest_outside_training(device):
    operations = [RandomResizedCrop((6, 7)), RandomTranslate(2), RandomHorizontalFlip(1), Cutout(2)]
    arrays = {"x_train": X, "y_train": [0] * 11, "x_valid": X[:5], "y_valid": [0] * 5}
    loader = make(arrays, device, pipeline=operations, shuffle_limit=0)
    first, _, valid, second = (data for _, data, _ in serve(loader, 4))
    assert_close(valid, X[:5] / 255)
    assert all((one != other).any() for one, other in zip(first, second, strict=True))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("none", {}),
        ("standard", {}),
        ("linear", {"interval": (0, 4)}),
        ("range_linear", {"interval": (0, 4)}),
        ("pointwise", {}),
        ("mean_disp", {}),
        ("internal_mean", {"scale": 3}),
        ("external_mean", {"mean_source": X[0]}),
        ("exp", {}),
    ],
)
def test_normalisers_follow_their_formulas_and_see_training_data_only(device, name, parameters):
    bytes_ = X // 2 + 9
    bytes_[:, 0, 0], bytes_[3] = 50, 50  # A constant feature, and a constant sample.
    x, each = bytes_.astype(float), {"axis": (1, 2, 3), "keepdims": True}
    spread, own = np.ptp(x, 0), np.ptp(x, **each)
    expected = {
        "none": x,
        "standard": (x - x.mean((0, 1, 2))) / x.std((0, 1, 2)),
        "linear": np.where(own, 4 * (x - x.min(**each)) / own.clip(1), 2),
        "range_linear": 4 * (x - x.min()) / np.ptp(x),
        "pointwise": np.where(spread, 2 * (x - x.min(0)) / spread.clip(1) - 1, 0),
        "mean_disp": (x - x.mean(0)) / spread.clip(1),
        "internal_mean": 3 * (x - x.mean(0)),
        "external_mean": x - X[0],
        "exp": np.exp(x) / np.exp(x).sum(**each),
    }[name]
    arrays = {"x_train": bytes_, "y_train": [0] * 11, "x_valid": 255 - X[:2], "y_valid": [0] * 2}
    loader = make(arrays, device, normalization_type=name, normalization_parameters=parameters)
    assert_close(one_epoch(loader)[0], expected, 1e-5)


def test_normalize_is_fitted_to_what_reaches_it_outside_training():
    data = run_pipeline([CenterCrop(2), RandomHorizontalFlip(1), Normalize()], None)
    middle = X[:, 2:4, 2:4]
    assert_close(data[:, :, ::-1], (middle - middle.mean((0, 1, 2))) / middle.std((0, 1, 2)))


class Brightness(Operation):
    training_only = True

    def __init__(self, most):
        self.most = most

    def generate_code(self):
        def brighten(batch, destination, context):
            return np.add(batch, self.most * context.draws[:, :1, None, None], out=destination)

        return brighten


class RecordContext(Operation):
    """Replaces each sample by its index, the epoch, and whether this is training."""

    def declare_state_and_memory(self, previous_state):
        return previous_state.replace(shape=(3,), dtype=np.int16), AllocationQuery((3,), np.int16)

    def generate_code(self):
        def note(batch, destination, context):
            destination[:] = 0, context.epoch, context.training
            destination[:, 0] = context.indices
            return destination

        return note


def test_a_users_operation_gets_its_buffer_draws_and_context(device):
    data = run_pipeline([Convert("float32"), {"type": "brightness", "most": 10}], device)
    assert_close(data, X + 10 * draws("brightness")[:, :1, None, None])
    loader = make(images(10), device, pipeline=[RecordContext()], validation_ratio=0.3)
    for (indices, data, _), facts in zip(serve(loader, 3), ([1, 1], [1, 0], [2, 1]), strict=True):
        assert data.tolist() == [[index, *facts] for index in indices]


@pytest.mark.parametrize("threads", [1, 4])
def test_a_buffer_is_refilled_only_after_a_slow_reader_is_done(device, threads):
    arrays = {"x_train": np.arange(100.0), "y_train": np.arange(100)}
    loader = make(arrays, device, minibatch_size=7, shuffle_limit=0, streaming=True, threads=threads)
    seen = []
    for data, labels in loader:
        time.sleep(0.003)
        seen += zip(data[:, 0].tolist(), labels.tolist(), strict=True)
    assert seen == [(n, n) for n in range(100)]


def test_a_slot_is_refilled_only_after_the_device_has_copied_it():
    import pyopencl as cl

    device = device_for("cpu").stream()
    arrays = {"x_train": np.arange(100.0), "y_train": np.arange(100)}
    loader = make(arrays, device, minibatch_size=4, shuffle_limit=0, streaming=True)
    loader.run()
    gate, copies = cl.UserEvent(device.context), np.zeros((20, 4), np.float32)
    cl.enqueue_barrier(device.queue, wait_for=[gate])
    opener = threading.Timer(0.2, gate.set_status, [cl.command_execution_status.COMPLETE])
    opener.start()
    events = []
    for row in copies:
        loader.run()
        events.append(cl.enqueue_copy(device.queue, row, loader.minibatch_data.devmem, is_blocking=False))
    device.sync()
    loader.stop()
    assert copies.ravel().tolist() == list(range(4, 84))


class Failing(Operation):
    def generate_code(self):
        def fail(batch, destination, context):
            if 17 in context.indices:
                raise KeyError("sample 17")
            return batch

        return fail


def test_an_error_in_a_thread_reaches_the_caller_and_no_thread_stays(device):
    loader = make(images(), device, pipeline=[Failing()], shuffle_limit=0, threads=2)
    batches = iter(loader)
    assert next(batches) and next(batches)
    with pytest.raises(KeyError, match="sample 17"):
        next(batches)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("veles_lite.loader")]


@pytest.mark.parametrize(("backend", "streaming"), [("cpu", False), ("cpu", True), ("numpy", True)])
def test_running_allocates_no_batch(backend, streaming):
    operations = [RandomTranslate(4), RandomHorizontalFlip(), Cutout(8), CenterCrop(30), Normalize(128, 64)]
    arrays = images(320, (32, 32, 3))
    loader = make(arrays, device_for(backend), pipeline=operations, minibatch_size=32, streaming=streaming)
    tracemalloc.start()
    try:
        for step in range(130):
            if step == 30:
                tracemalloc.reset_peak()
                before = tracemalloc.get_traced_memory()[0]
            loader.run()
        after, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        loader.stop()
    smallest_buffer = 32 * 30 * 30 * 3
    assert peak - before < smallest_buffer * 0.6 and after - before < 16_000


def test_the_loader_feeds_pytorch_without_a_copy(device):
    import torch

    arrays = images()
    pipeline = [RandomHorizontalFlip(1), ToLayout("NCHW"), ToTensor()]
    loader = loader_class("arrays")(None, arrays=arrays, pipeline=pipeline, minibatch_size=8)
    loader.initialize(device=device)
    orders = []
    for _ in range(2):
        orders.append([])
        for batch, labels in loader:
            indices = loader.minibatch_indices[: len(labels)]
            assert batch.data_ptr() == loader.minibatch_data.mem.ctypes.data
            assert labels.dtype == torch.int64 and labels.tolist() == (indices % 3).tolist()
            assert_close(batch.numpy(), arrays["x_train"][indices, :, ::-1].transpose(0, 3, 1, 2) / 255)
            orders[-1] += indices.tolist()
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1])
    assert [len(labels) for _, labels in loader.batches(VALID)] == [2]


class ReturnsNothing(Operation):
    def generate_code(self):
        return lambda batch, destination, context: None


@pytest.mark.parametrize(
    ("operations", "message"),
    [
        ([ToDevice(), Failing()], r"Failing\(\) has no kernel"),
        ([ToDevice(), ToDevice()], "only one"),
        ([ToTensor(), Cutout(1)], "last"),
        ([CenterCrop(9)], "larger than the images, which are 6x7"),
        ([Cutout(7)], "larger"),
        ([ToLayout("NCHW"), Cutout(1)], "NHWC"),
        ([View(shape=[5])], "does not fit"),
        ([Normalize([1, 2], 1)], r"\(2,\)"),
        ([RandomTranslate(1, fill=(1, 2))], "3 channels"),
        ([Cutout], r"Write Cutout\("),
        ([{"type": "cut_out"}], "'cutout'"),
        ([{"type": "cutout", "crop_sise": 2}], "'crop_size'"),
        (["cutout"], "crop_size"),
        ([ReturnsNothing()], "must return"),
    ],
)
def test_a_broken_chain_is_refused_by_name(operations, message):
    with pytest.raises((ConfigError, BadFormatError), match=message):
        run_pipeline(operations, None)
