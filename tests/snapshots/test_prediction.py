"""A loaded model computes what its training net does outside training, from raw samples of any kind."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.snapshots.support import LAYERS, images, new_run, scrambled, trained, write_workflow
from tests.support import assert_close, device_for
from veles_lite import load_model, prng
from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.backends import OpenCLDevice
from veles_lite.error import UserError
from veles_lite.kernels import Program
from veles_lite.memory import Array
from veles_lite.net import registry
from veles_lite.opencl.replay import Replay
from veles_lite.snapshots import save_snapshot
from veles_lite.tasks import Classes
from veles_lite.znicz.all2all import All2All, All2AllTanh
from veles_lite.znicz.blocks import residual_block
from veles_lite.znicz.standard_workflow import StandardWorkflow

HEAD = {"type": "softmax"}
CONV = {"type": "conv", "name": "conv", "n_kernels": 4, "kx": 3, "ky": 3, "padding": 1}
NORM, RELU, DROPOUT = ({"type": kind} for kind in ("batch_norm", "activation_relu", "dropout"))
BLOCKS = [CONV, NORM, RELU, *(residual_block(n, s, 4) for n, s in (("a", "activation_relu_3"), ("b", "a")))]


@pytest.mark.parametrize(
    ("layers", "units_left"),
    [
        ([CONV | {"include_bias": False}, DROPOUT, NORM, {"type": "activation_tanh", "alpha": 2}], 1),
        ([CONV, NORM, NORM | {"epsilon": 0.3}, {"type": "activation_mul"}, RELU], 2),
        ([{"type": "all2all", "output_sample_shape": (3, 2, 2), "weights_transposed": True}, NORM], 1),
        ([{"type": "all2all", "output_sample_shape": (3, 2)}, NORM, {"type": "activation_gelu"}], 1),
        ([CONV | {"type": "conv_relu"}, NORM, RELU], 2),
        ([CONV, NORM | {"name": "norm"}, {"type": "add", "inputs": ["conv", "norm"]}, RELU], 3),
        ([CONV, DROPOUT | {"name": "d"}, RELU | {"name": "r"}, {"type": "concat", "inputs": ["d", "r"]}], 3),
        ([CONV, NORM, {"type": "deconv", "tied_to": "conv"}, NORM], 4),
        ([DROPOUT, RELU], 1),
        (BLOCKS, 7),
    ],
)
def test_layers_merge_only_where_the_result_stays(path, layers, units_left):
    samples, expected = scrambled(path, [*layers, HEAD])
    model = load_model(path, device="numpy", batch_size=3)
    assert_close(model.predict(samples), expected, 1e-5)
    assert len(model.trained.executable.units) == units_left + 1


def test_any_number_of_samples_without_another_build(path, device, monkeypatch):
    layers = [*BLOCKS, {"type": "max_pooling", "kx": 2, "ky": 2}, HEAD]
    samples, expected = scrambled(path, layers, arrays=images(), normalization_type="standard")
    model = load_model(path, device=device, batch_size=4)
    monkeypatch.setattr(device, "build", lambda source: pytest.fail("A kernel was built."), raising=False)
    for count in (12, 1, 0, 4, 7):
        assert_close(model.predict(samples[:count]), expected[:count])
    for alike in (samples.astype(float), samples.tolist(), np.asfortranarray(samples)):
        assert_close(model.predict(alike), expected)
    assert_close(model.predict(samples[3]), expected[3:4])
    with ThreadPoolExecutor(3) as pool:
        assert_close(np.concatenate(list(pool.map(model.predict, samples))), expected)
    units = list(model.trained.executable.units.values())
    assert len({unit.output.owner for unit in units[:7]}) == 1 and not units[7].input_offset


@pytest.mark.parametrize("zero_copy", [True, False])
def test_later_batches_are_replayed(path, zero_copy):
    samples, expected = scrambled(path, [*BLOCKS, HEAD], arrays=images(), normalization_type="standard")
    device = OpenCLDevice(zero_copy=zero_copy)
    model, launched = load_model(path, device=device, batch_size=2), []
    assert_close(model.predict(samples), expected)
    assert {unit.run_calls for unit in model.trained.executable.units.values()} == {2}
    device.on_launch = lambda kernel, event: launched.append(kernel.name)
    assert_close(model.predict(samples[:1]), expected[:1])
    assert launched[-1] == "softmax"


def test_a_kernel_that_is_launched_twice_is_not_replayed():
    device, values = device_for("cpu"), np.arange(4, dtype=np.float32)
    source = "__kernel void add(__global float *x, const float y) { x[get_global_id(0)] += y; }"
    add = Program(device, device.build(source), values.dtype, [], "test").kernel("add").over([4], [1])
    array = Array(values.copy())
    replay = Replay(lambda: (add(array, 1.0), add(array, 10.0)), device)
    for _ in range(4):
        replay()
    assert_close(array.mem, values + 44)


def test_float_samples_go_straight_to_the_device(path):
    samples, expected = scrambled(path, [HEAD])
    assert_close(load_model(path, device="ocl", batch_size=2).predict(samples), expected)


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.zeros((2, 5, 5, 2), np.uint8), r"a sample has \(6, 6, 2\)"),
        (np.full((1, 6, 6, 2), 0.5), "0 to 255"),
        (np.full((1, 6, 6, 2), np.nan), "0 to 255"),
        ([["cat"]], "array of numbers"),
        ("cat.png", "no file or folder cat.png"),
    ],
)
def test_unfit_samples(path, samples, cause):
    scrambled(path, [HEAD], arrays=images())
    with pytest.raises(UserError, match=cause):
        load_model(path, device="numpy").predict(samples)


def test_nan_and_bad_settings(path):
    samples, _ = scrambled(path, [HEAD])
    samples[2, 0] = np.nan
    with pytest.raises(UserError, match="sample 2"):
        load_model(path, device="numpy").predict(samples)
    for settings in ({"batch_size": 0}, {"batch_size": 2**40}, {"device": "cuda"}):
        with pytest.raises(UserError, match=r"batch|cuda"):
            load_model(path, **{"device": "numpy"} | settings)


@pytest.fixture
def photos(cli, path, rng):
    """A net for two classes with awkward names, trained on a folder of images that it crops."""
    for number in range(12):
        folder = Path("photos", ["=1+1", "rød\x1b[2J"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 60, (8, 8, 3), np.uint8)
        pixels[..., number % 2] += 190
        Image.fromarray(pixels).save(folder / f"{number}.png")
    pipeline = [{"type": "center_crop", "size": 6}, "normalize"]
    workflow = StandardWorkflow(
        layers=[HEAD],
        loader_config={"data_path": "photos", "pipeline": pipeline},
        decision_config={"max_epochs": 9},
    )
    save_snapshot(trained(workflow), path)
    Path("photos").rename("new")
    return path


def test_images_in_every_output_format(cli, photos):
    with Image.open("new/=1+1/0.png") as image:
        image.resize((30, 30)).save("@big.jpg")
    inputs = ("@big.jpg", "new")
    for name in ("p.csv", "p.json", "p.npy"):
        assert cli("predict", photos, *inputs, "--output", name).out == ""
    classes = ["=1+1"] * 7 + ["rød\x1b[2J"] * 6
    outputs, records = np.load("p.npy"), json.loads(Path("p.json").read_text())
    assert outputs.argmax(1).tolist() == [0] * 7 + [1] * 6 and [r["class"] for r in records] == classes
    assert [list(record["probabilities"].values()) for record in records] == outputs.tolist()
    with Path("p.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["input"], rows[0]["class"], rows[-1]["class"]) == ("'@big.jpg", "'=1+1", classes[-1])
    assert_close([float(row["probability"]) for row in rows], outputs.max(1), 1e-6)
    printed = cli("predict", photos, *inputs).out
    assert (
        printed.splitlines()[1].split() == ["@big.jpg", "=1+1", f"{outputs[0, 0]:.4f}"]
        and "\x1b" not in printed
    )


def test_arrays_come_raw_or_at_the_nets_input_size(cli, photos):
    model = load_model(photos, device="numpy")
    _, raw = model.read("new")
    for samples in (raw, raw[:, 1:7, 1:7].astype(np.float32)):
        np.save("samples.npy", samples)
        assert cli("predict", photos, "samples.npy", "-o", "p.npy").code == 0
        assert np.array_equal(np.load("p.npy"), model.predict(raw))


def test_mistakes_on_the_command_line(cli, photos):
    np.save("small.npy", np.zeros((2, 3, 3, 3), np.uint8))
    Path("cut.png").write_bytes(Path("new/=1+1/0.png").read_bytes()[:80])
    for words, cause in (
        (["gone.png"], "gone.png"),
        (["cut.png"], "cut.png"),
        (["small.npy"], "(8, 8, 3)"),
        (["new", "-o", "p.xlsx"], ".csv, .json, .npy"),
        (["small.npy", "-o", "small.npy"], "overwrite"),
        (["new", "-o", "small.npy/p.csv"], "Cannot write"),
        (["new", "--set", "root.a=1"], "--workflow"),
    ):
        assert cause in cli("predict", photos, *words).refusal()


def test_a_table_is_read_by_the_names_of_its_columns(cli, path):
    rows = [f"{n % 7},{'ab'[n % 2]},{100 + 10 * (n % 7) + 50.5 * (n % 2)}" for n in range(56)]
    Path("train.csv").write_text("\n".join(["size,kind,price", *rows]))
    workflow = StandardWorkflow(
        layers=[{"type": "all2all", "learning_rate": 0.1}],
        loader_config={"data_path": "train.csv", "categorical_columns": ["kind"], "minibatch_size": 8},
        decision_config={"max_epochs": 20},
    )
    save_snapshot(trained(workflow), path)
    Path("new.csv").write_text("kind;size\nb;2\na;6\n")
    assert cli("predict", path, "new.csv", "-o", "p.json").code == 0
    assert_close(
        [record["output"] for record in json.loads(Path("p.json").read_text())], [[170.5], [160]], 0.01
    )
    assert cli("predict", path, "new.csv").out.split()[:3] == ["input", "output", "new.csv:2"]


def test_a_layer_of_the_users_needs_its_file_and_no_data(cli, monkeypatch):
    source = Path("listed.py").read_text().replace(str(LAYERS), str([{"type": "shifted", "by": 0.5}, HEAD]))
    own = """
from zope.interface import implementer
from veles_lite.accelerated_units import INumpyUnit
from veles_lite.znicz.nn_units import Forward

@implementer(INumpyUnit)
class Shifted(Forward):
    MAPPING = "shifted"

    def __init__(self, workflow, *, by, **kwargs):
        super().__init__(workflow, **kwargs)
        self.by = by

    def initialize(self, device=None, **kwargs):
        self.allocate("output", self.input.shape, self.input.dtype)

    def numpy_run(self):
        self.output.assign(self.input.mem - self.by)
"""
    write_workflow("own.py", own + source)
    results = cli("own.py", "--out", "run").results
    Path("data.npz").unlink()
    monkeypatch.delitem(registry._forwards, "shifted")
    np.save("test.npy", images()["x_test"])
    assert "'shifted'" in cli("predict", "run", "test.npy").refusal()
    assert cli("predict", "run", "test.npy", "--workflow", "own.py", "-o", "p.npy").code == 0
    true = np.load("p.npy")[np.arange(10), np.arange(40, 50) % 3]
    assert results["test_loss"] == pytest.approx(-np.log(true).mean(), 1e-4)


def test_a_hand_wired_net_needs_its_file_but_neither_its_settings_nor_data(cli):
    cli("wired.py", "root.job.hidden=7", "--out", "run")
    Path("data.npz").unlink()
    np.save("test.npy", images()["x_test"])
    words = ("predict", "run", "test.npy")
    assert "--workflow" in cli(*words).refusal()
    other = ("--workflow", "wired.py", "--set", "root.job.hidden=8")
    assert "(7, 72) in the snapshot" in cli(*words, *other).refusal()
    for backend in ("numpy", "ocl"):
        options = ("--workflow", "wired.py", "-a", backend, "-o", f"{backend}.npy")
        assert cli(*words, *options).code == 0
    assert np.load("numpy.npy").argmax(1).tolist() == list(np.arange(40, 50) % 3)
    assert_close(np.load("ocl.npy"), np.load("numpy.npy"))


def test_a_layer_list_that_was_rewired_is_stored_as_it_ran(path):
    workflow = new_run([RELU | {"name": "skipped"}, HEAD], 1, loader={"normalization_type": "standard"})
    workflow.forwards[1].link_attrs(workflow.loader, ("input", "minibatch_data"))
    workflow.initialize(device=device_for("numpy"))
    save_snapshot(workflow, path)
    true = load_model(path, device="numpy").predict(images()["x_test"])
    assert workflow.evaluate().loss == pytest.approx(
        -np.log(true[np.arange(10), np.arange(40, 50) % 3]).mean(), 1e-4
    )


def test_layers_that_share_weights_by_a_link_need_their_workflow(path):
    def rewired():
        twins = [{"type": "all2all_tanh", "name": name, "output_sample_shape": 5} for name in "abc"]
        workflow = new_run([*twins, HEAD], 1, loader={"normalization_type": "standard"})
        workflow["c"].link_attrs(workflow["b"], "weights")
        return workflow

    save_snapshot(workflow := trained(rewired()), path)
    with pytest.raises(UserError, match="wired by hand"):
        load_model(path, device="numpy")
    with pytest.raises(UserError, match="not initialized"):
        load_model(path, device="numpy", workflow=workflow)
    loss = workflow.evaluate().loss
    for model in (load_model(path, device="numpy", workflow=rewired()), load_model(workflow, device="numpy")):
        true = model.predict(images()["x_test"])[np.arange(10), np.arange(40, 50) % 3]
        assert loss == pytest.approx(-np.log(true).mean(), 1e-4)
    assert workflow.evaluate().loss == loss


def test_a_net_without_a_loader_and_partly_in_a_nested_workflow(path, rng):
    samples = rng.standard_normal((3, 4), np.float32)

    def wired():
        outer = AcceleratedWorkflow()
        inner = AcceleratedWorkflow(outer).link_from(outer.start_point)
        hidden = All2AllTanh(inner, output_sample_shape=5).link_from(inner.start_point)
        hidden.input = Array(samples.copy())
        inner.end_point.link_from(hidden)
        head = All2All(outer, name="head", output_sample_shape=2).link_attrs(hidden, ("input", "output"))
        outer.end_point.link_from(head.link_from(inner))
        return outer

    prng.seed(1)
    save_snapshot(workflow := trained(wired()), path)
    prng.seed(2)
    model = load_model(path, device="numpy", batch_size=2, workflow=wired())
    assert_close(model.predict(samples), workflow["head"].output, 1e-6)


def test_classes_that_share_a_name_keep_their_own_probabilities():
    names = ["crane", "dog", "crane"]
    record = Classes((3,), names).record(np.array([0.5, 0.375, 0.125]), None)
    assert (record["class"], record["probability"]) == ("crane (0)", 0.5)
    assert record["probabilities"] == {"crane (0)": 0.5, "dog": 0.375, "crane (2)": 0.125}
