import numpy as np
import pytest

from tests.sequences.rhythms import LSTM, rhythms, run_on, stacked, turned
from tests.snapshots.support import trained
from tests.support import assert_close, device_for
from veles_lite import prng
from veles_lite.dummy import DummyWorkflow
from veles_lite.error import UserError
from veles_lite.loader import ArrayLoader, FileLoader, Preprocessing, describe, pack
from veles_lite.znicz.standard_workflow import StandardWorkflow

LISTS = rhythms()


def first_batch(arrays, device=None, **loader):
    workflow = run_on(arrays, LSTM, validation_ratio=0, shuffle_limit=0, minibatch_size=30, **loader)
    workflow.initialize(device=device or device_for("numpy"))
    workflow.loader.run()
    return workflow.loader.minibatch_data


def standardised():
    steps = np.concatenate(LISTS["x_train"]).astype(float)
    return np.nan_to_num((stacked(LISTS)["x_train"] - steps.mean(0)) / steps.std(0))


@pytest.mark.parametrize("layout", ["NTC", "NCT"])
@pytest.mark.parametrize("fill", [None, np.nan, 0, 1e30, np.inf])
def test_each_channel_is_standardised_without_the_padding(layout, fill):
    arrays = LISTS if fill is None else stacked(LISTS, fill)
    batch = first_batch(turned(arrays) if layout == "NCT" else arrays, layout=layout)
    assert batch.axes == "NTC" and batch.lengths.values.tolist() == [len(x) for x in LISTS["x_train"]]
    assert_close(batch.mem, standardised(), 1e-5)


@pytest.mark.kernels
def test_a_device_measures_the_lengths(ocl_device):
    batch = first_batch(turned(LISTS), ocl_device, layout="NCT")
    assert batch.lengths.values.tolist() == [len(x) for x in LISTS["x_train"]]
    assert_close(batch.mem, standardised(), 1e-5)


@pytest.mark.parametrize("layout", ["NTC", "NCT"])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float64"])
def test_two_axes_are_one_channel(layout, dtype, rng):
    x = rng.integers(1, 200, (30, 9)).astype(dtype)
    batch = first_batch({"x_train": x, "y_train": np.arange(30) % 2}, layout=layout)
    assert batch.lengths is None
    assert_close(batch.mem, (x[..., None] - x.mean()) / x.std(), 1e-5)


def test_the_given_arrays_are_left_alone():
    arrays = stacked(LISTS, 7)
    first_batch(arrays)
    np.testing.assert_array_equal(arrays["x_train"], stacked(LISTS, 7)["x_train"])


def test_neither_the_padding_nor_its_amount_changes_a_run():
    def weights(arrays, **loader):
        prng.seed(1)
        layers = [{"type": "conv1d", "n_kernels": 3, "kx": 3}, {"type": "batch_norm"}, *LSTM]
        return trained(run_on(arrays, layers, **loader)).net.state_dict()

    expected = weights(LISTS)
    for found in (weights(stacked(LISTS, -1e9, 20)), weights(LISTS, steps=17)):
        for name in (name for name in expected if not name.endswith("bias")):
            assert_close(found[name], expected[name], 1e-5)


def test_files_and_packs_keep_the_lengths(tmp_path):
    np.savez(tmp_path / "a.npz", **turned(stacked(LISTS, 0)))
    pack(tmp_path / "a.npz", tmp_path / "pack", layout="NCT")
    assert describe(tmp_path / "pack").layout == "NCT"
    for source in ({"data_path": tmp_path / "a.npz", "layout": "NCT"}, {"data_path": tmp_path / "pack"}):
        whole = {"validation_ratio": 0, "shuffle_limit": 0, "minibatch_size": 30}
        workflow = StandardWorkflow(layers=LSTM, loader_config=source | whole)
        workflow.initialize(device=device_for("numpy"))
        workflow.loader.run()
        assert workflow.loader.minibatch_data.lengths.values.tolist() == [len(x) for x in LISTS["x_train"]]
        assert_close(workflow.loader.minibatch_data.mem, standardised(), 1e-5)


def changed(arrays, name, index, value):
    arrays = arrays | {name: arrays[name].copy()}
    arrays[name][index] = value
    return arrays


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (changed(LISTS, "x_train", 7, np.zeros((0, 2))), "sample 7 of x_train is empty"),
        (changed(stacked(LISTS), "x_test", 3, np.nan), "sample 3 of x_test is empty"),
        (changed(stacked(LISTS, 0), "lengths_train", 9, 0), "sample 9 of x_train is empty"),
        (changed(stacked(LISTS, 0), "lengths_test", 2, 12), "sample 2 of x_test is 12, beyond the 11 steps"),
        (changed(stacked(LISTS, 0), "lengths_test", 2, -1), "sample 2 of x_test is -1"),
        (changed(stacked(LISTS), "x_train", (5, 1, 1), np.nan), "Step 1 of sample 5 of x_train"),
        (changed(stacked(LISTS, 0), "x_train", (5, 1, 0), np.inf), "Step 1 of sample 5 of x_train"),
        (changed(LISTS, "x_train", 4, np.zeros((5, 3))), "sample 4 of x_train has 3 channels"),
        (stacked(LISTS) | {"lengths_train": [4, 5]}, "a number for each of 30 samples"),
        (LISTS | {"lengths_valid": [4]}, "no x_valid"),
        (turned(LISTS), "set layout='NCT'"),
    ],
)
def test_faults_are_named_by_sample(arrays, message):
    with pytest.raises(UserError, match=message):
        first_batch(arrays)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 10}, "sample 7 of x_test has the length 11, and steps is 10"),
        ({"steps": 2**25}, "at most 16,777,216 steps"),
        ({"layout": None}, "layout"),
        ({"normalization_type": "linear"}, "cannot leave out the padding"),
    ],
)
def test_settings_that_do_not_suit(settings, message):
    with pytest.raises(UserError, match=message):
        first_batch(LISTS, **settings)


def test_lengths_without_a_layout_are_not_passed_over():
    with pytest.raises(UserError, match=r"has lengths_test, which only sequences have.*NTC"):
        first_batch(stacked(LISTS, 0), layout=None)


def test_a_padded_sequence_is_no_target():
    with pytest.raises(UserError, match="differ in length"):
        trained(run_on(LISTS, [{"type": "dense", "output_sample_shape": 2}], targets="input"))


def test_same_padding_that_would_shift_is_refused():
    def run(kx):
        conv = {"type": "conv1d", "n_kernels": 2, "kx": kx, "sliding": 2, "padding": "same"}
        return trained(run_on(LISTS, [conv, *LSTM], 1))

    assert run(kx=4).forwards[0].output.shape[1] == 6
    with pytest.raises(UserError, match="shift with each sequence's length"):
        run(kx=3)


@pytest.mark.parametrize(
    ("x", "warning"),
    [
        (np.ones((30, 3, 100)), 'Is the layout "NCT"?'),
        (stacked(LISTS, 0)["x_train"], "end with 0. If that is padding"),
    ],
)
def test_suspicious_sequences_draw_a_warning(x, warning, caplog):
    first_batch({"x_train": x, "y_train": LISTS["y_train"]})
    assert warning in caplog.text


def test_a_sequence_that_is_too_short_for_the_net_is_named():
    with pytest.raises(UserError, match=r"sample 0 of x_test has the length 4.* 'wide' .* from 5 on"):
        wide = {"type": "conv1d", "name": "wide", "n_kernels": 2, "kx": 5}
        trained(run_on(rhythms(train=32) | {"x_train": np.ones((32, 9, 2))}, [wide, *LSTM]))


TOKENS = {"x_train": [[1, 2, 3], [4], [0, 2]] * 10, "y_train": [0, 1, 1] * 10}


def test_tokens_are_not_standardised():
    table = {"type": "embedding", "n_tokens": 5, "output_sample_shape": 2}
    workflow = trained(run_on(TOKENS, [table, *LSTM], 1, layout="NT", validation_ratio=0, minibatch_size=30))
    rows = {tuple(row) for row in workflow.loader.minibatch_data.mem.tolist()}
    assert rows == {(1, 2, 3), (4, 0, 0), (0, 2, 0)}


@pytest.mark.parametrize(
    ("token", "message"),
    [(5, r"index 5 in sample 17 of x_train .* from 0 to 4"), (-1, r"sample 17 of x_train .* holds -1")],
)
def test_a_token_beyond_the_table_is_named_before_training(token, message):
    table = {"type": "embedding", "n_tokens": 5, "output_sample_shape": 2}
    workflow = run_on(changed(TOKENS, "x_train", 17, [1, token]), [table, *LSTM], layout="NT")
    with pytest.raises(UserError, match=message):
        workflow.initialize(device=device_for("numpy"))


@pytest.mark.parametrize("targets", ["values", "tags"])
def test_padding_is_never_a_target(targets):
    arrays = LISTS | {
        f"y_{part}": [(x[:, 0] > 0) * 1 for x in LISTS[f"x_{part}"]] for part in ("train", "test")
    }
    with pytest.raises(UserError, match="for each step"):
        trained(run_on(arrays, [LSTM[0], {"type": "all2all"}], targets=targets))


def trained_on(x, lengths=None, **settings):
    arrays = {"x_train": x, "y_train": np.arange(len(x)) % 2, "lengths_train": lengths}
    loader = ArrayLoader(None, arrays=arrays, layout="NTC", **settings)
    loader.initialize(device=device_for("numpy"))
    return Preprocessing.from_stored(*loader.preprocessing.to_stored()).inputs


def padded_with(value, lengths, steps=9):
    x = np.random.default_rng(0).normal(5, 1, (len(lengths), steps, 2)).round(2)
    return np.where(np.arange(steps)[:, None] < np.array(lengths)[:, None, None], x, value)


LENGTHS = [3, 9, 5, 2, 6, 4]


@pytest.mark.parametrize("value", [0, -1])
def test_prediction_trims_the_padding_that_training_had(value):
    inputs, expected = trained_on(x := padded_with(value, LENGTHS), LENGTHS), padded_with(np.nan, LENGTHS)
    wider = np.pad(x, ((0, 0), (0, 3), (0, 0)), constant_values=value)
    for given, rows in ((x, expected), (wider, expected), (x[0], expected[:1])):
        assert np.array_equal(inputs.checked(given, "x"), rows, equal_nan=True)


@pytest.mark.parametrize("training", ["noise", "ends like its padding", "NaN"])
def test_padding_that_cannot_be_told_needs_the_lengths(training):
    x = padded_with(np.random.default_rng(1).random((6, 9, 2)) if training == "noise" else 0, LENGTHS)
    x[0, 2] *= training != "ends like its padding"
    expected = np.where(np.isnan(padded_with(np.nan, LENGTHS)), np.nan, x)
    inputs = trained_on(expected) if training == "NaN" else trained_on(x, LENGTHS)
    with pytest.raises(UserError, match=r"may be padded.*lengths="):
        inputs.checked(x, "x")
    for checked in (inputs.checked(x, "x", LENGTHS), inputs.checked(expected, "x")):
        assert np.array_equal(checked, expected, equal_nan=True)


def test_steps_that_dwarf_the_data_are_refused_at_once():
    with pytest.raises(UserError, match="steps is 16,777,216, and the longest sequence has 9"):
        trained_on(padded_with(0, LENGTHS), steps=1 << 24)


@pytest.mark.parametrize(("steps", "classes"), [(10, 12), (12, 12), (13, 12)])
def test_one_hot_rows_are_the_classes_of_whole_sequences(rng, steps, classes):
    arrays = {
        "x_train": rng.random((48, steps, 3)),
        "y_train": np.eye(classes, dtype=int)[np.arange(48) % 12],
    }
    assert "one of 12 classes" in (summary := describe(arrays, layout="NTC")).facts[0]
    assert summary.targets == "labels"


@pytest.mark.parametrize("last_length", [3, 2])
@pytest.mark.parametrize("is_packed", [False, True])
def test_tokens_beyond_float32_are_served_exactly(tmp_path, device, is_packed, last_length):
    tokens = np.array([[2**24 + 1, 5, 2**30 + 1], [0, 2**24 + 3, 7]])
    arrays = {"x_train": tokens, "y_train": [0, 1], "lengths_train": [3, last_length]}
    settings = {"validation_ratio": 0, "shuffle_limit": 0}
    if is_packed:
        np.savez(tmp_path / "tokens.npz", **arrays)
        pack(tmp_path / "tokens.npz", tmp_path / "pack", layout="NT")
        loader = FileLoader(DummyWorkflow(), data_path=tmp_path / "pack", **settings)
    else:
        loader = ArrayLoader(DummyWorkflow(), arrays=arrays, layout="NT", **settings)
    loader.gives_indices = True
    loader.initialize(device=device)
    loader.run()
    loader.stop()
    served = np.array(loader.minibatch_data)
    assert served.dtype == np.int32
    assert served[0].tolist() == tokens[0].tolist()
    assert served[1, :last_length].tolist() == tokens[1, :last_length].tolist()
