"""The ``finetune`` workflow, on each kind of source and with each setting."""

import contextlib
import itertools
import re
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

from tests.cli.conftest import TINY
from tests.finetuning.conftest import BACKBONE
from tests.support import assert_close, device_for
from tests.test_pretrained import ResNet18
from veles_lite import import_model, load_model, save_model
from veles_lite.error import ConfigError
from veles_lite.finetuning import FineTuning
from veles_lite.net import Net
from veles_lite.sizing import Sizing
from veles_lite.znicz.best_weights import BestWeights

FLAT = [
    {"type": "reshape", "shape": [-1]},
    {"type": "all2all_relu", "output_sample_shape": 3},
    {"type": "softmax"},
]
#: A workflow file as users have copied it: one layer list, in which all layers learn from the start.
PLAIN = f"""
from veles_lite.znicz.standard_workflow import StandardWorkflow
from veles_lite.config import root
root.finetune.update({{"image_size": 14, "gd": {{"learning_rate": 0.003}}}})

def run(load, main):
    *body, head = {BACKBONE}
    normalize = {{"type": "normalize", "mean": [120, 110, 100], "std": [60, 50, 40]}}
    load(
        StandardWorkflow,
        layers=[body, {{"type": "softmax", "name": "fc", "learning_rate": 0.01}}],
        loader_config={{
            "image_size": 14, "channels": 3, "minibatch_size": 6,
            "pipeline": [{{"type": "random_resized_crop", "size": 10}}, normalize],
        }},
        gd_config={{"optimizer": "adamw", "learning_rate": 0.003, "weights_decay": 0.01}},
        lr_adjuster_config={{"lr_policy_name": "cosine", "warmup_epochs": 1}},
        decision_config={{"max_epochs": 10}},
    )
    main()
"""


@contextlib.contextmanager
def interrupted_in(step):
    original_run, steps = BestWeights.run, itertools.count(1)

    def run(self):
        original_run(self)
        if next(steps) == step:
            signal.raise_signal(signal.SIGINT)

    with mock.patch.object(BestWeights, "run", run):
        yield


def last_of(run):
    return import_model(f"{run}/last.safetensors").state_dict()


def test_the_head_learns_first_and_the_body_at_a_rate_that_suits_its_weights(finetune):
    start = import_model("tiny.safetensors").state_dict()
    assert finetune("--out", "head", epochs=2, head_epochs=2).code == 0
    for name in ("stem/weights", "norm/bias", "norm/running_mean"):
        assert np.array_equal(last_of("head")[name], start[name])
    assert last_of("head")["fc/weights"].shape == (3, 4)

    outcome = finetune("--out", "all", epochs=2, head_epochs=1, minibatch_size=32, gd__weights_decay=0)
    rate = 0.001 * np.sqrt(np.mean(start["stem/weights"] ** 2))
    assert f"alone until epoch 2. Then the body learns at a rate of {rate:.2g}." in outcome.err
    # Adam's first step moves a weight by its rate.
    assert np.abs(last_of("all")["stem/weights"] - start["stem/weights"]).max() == pytest.approx(rate, 0.03)


@pytest.mark.parametrize("update", [None, True])
def test_batch_normalisation_learns_on_the_models_own_statistics(finetune, update):
    results = finetune("--out", "run", epochs=3, update_statistics=update).results
    assert last_of("run")["norm/bias"].any() and last_of("run")["norm/running_mean"].any() == bool(update)
    assert results["best_epoch"] == 3
    np.testing.assert_equal(import_model("run").state_dict(), last_of("run"))


@pytest.mark.parametrize(("epochs", "words"), [(1, "The body learns"), (10, "alone until epoch 3")])
def test_the_head_has_a_fifth_of_the_run(finetune, epochs, words):
    assert words in finetune("--epochs", epochs, "--dry-run", "exec").err


def test_a_frozen_body_learns_the_colours_from_features_that_are_kept(finetune):
    outcome = finetune("--out", "run", freeze=True, augmentation=[], head_learning_rate=0.1)
    assert "features are kept" in outcome.err and outcome.results["epochs"][-1]["train_accuracy"] == 1
    start = import_model("tiny.safetensors").state_dict()
    assert np.array_equal(last_of("run")["stem/weights"], start["stem/weights"])
    assert finetune("--out", "thawed", weights="run", epochs=1).code == 0
    assert not np.array_equal(last_of("thawed")["stem/weights"], start["stem/weights"])


@pytest.mark.parametrize("step", [2, 6, 11])
def test_a_run_resumes_to_the_bit_without_its_source(finetune, step):
    settings = {"epochs": 4, "head_epochs": 2, "augmentation": [], "image_size": 8, "mean": 0.3}
    expected = finetune(**settings).results["weights_sha256"]
    with interrupted_in(step):
        assert finetune("--out", "run", **settings).code == 130
    Path("tiny.safetensors").unlink()
    outcome = finetune("-w", "run", epochs=4, augmentation=[])
    assert outcome.results["weights_sha256"] == expected and "warning" not in outcome.err


def test_a_run_of_the_plain_recipe_goes_on_with_it(cli, finetune):
    Path("plain.py").write_text(PLAIN)
    plain = ("plain.py", "--data", "photos", "-a", "numpy")
    expected = cli(*plain).results["weights_sha256"]
    with interrupted_in(5):
        assert cli(*plain, "--out", "run").code == 130
    outcome = finetune("-w", "run", augmentation=[{"type": "random_resized_crop", "size": 10}])
    assert outcome.results["weights_sha256"] == expected and "warning" not in outcome.err


def normalizer_of(run):
    step = load_model(run, device="numpy").preprocessing.pipeline[-1]
    return np.array([step["mean"], step["std"]]) / 255


def test_images_are_prepared_as_the_source_tells_or_the_settings_say(finetune):
    outcome = finetune("--out", "guessed", epochs=1)
    assert "warning: The model does not tell its mean and std, so ImageNet's" in outcome.err
    assert_close(normalizer_of("guessed"), [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    assert load_model("guessed", device="numpy").sample_shape == (10, 12, 3)
    given = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.6, 0.7], "image_size": 7}
    for run, settings in (("given", given), ("inherited", {"weights": "given"})):
        assert "warning" not in finetune("--out", run, epochs=1, **settings).err
        assert_close(normalizer_of(run), [given["mean"], given["std"]])
        assert load_model(run, device="numpy").sample_shape == (7, 7, 3)


@pytest.mark.parametrize("as_folder", [False, True])
def test_the_bare_weights_of_a_resnet18(finetune, as_folder):
    model = ResNet18()
    Path("bare").mkdir()
    save_file(model.state_dict(), "bare/model.safetensors")
    source = "bare" if as_folder else "bare/model.safetensors"
    settings = {"freeze": as_folder, "image_size": 16, "gd__learning_rate": 0.003, "minibatch_size": 32}
    assert "layer4.1.conv2" in finetune("--out", "run", weights=source, epochs=1, **settings).err
    state = last_of("run")
    assert state["fc.weight"].shape == (3, 512)
    change = np.abs(state["conv1.weight"] - model.conv1.weight.detach().numpy())
    assert change.max() == pytest.approx(0 if as_folder else 0.003, rel=0.01)


def test_from_scratch_nothing_waits(finetune):
    outcome = finetune("--dry-run", "exec", weights=None, image_size=8)
    assert "The body learns at a rate of 0.003." in outcome.err and "warning" not in outcome.err


def test_arrays_are_brought_to_the_models_size(rng):
    arrays = {"x_train": rng.integers(256, size=(9, 5, 5, 1), dtype=np.uint8), "y_train": np.arange(9) % 2}
    workflow = FineTuning(
        weights=Net.from_layers(BACKBONE, (10, 12, 1)),
        loader_name="arrays",
        loader_config={"arrays": arrays},
        decision_config={"max_epochs": 1},
    )
    for _ in range(2):
        workflow.initialize(device=device_for("numpy"))
    workflow.run()
    assert workflow.loader.sample_shape == (10, 12, 1) and len(workflow.loader.pipeline) == 2
    assert load_model(workflow, device="numpy").predict(arrays["x_train"]).shape == (9, 2)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mean": [123, 116, 103]}, "on the scale from 0 to 1"),
        ({"std": 0}, "std is a number"),
        ({"mean": [0.5, 0.5]}, "each of 3 channels"),
        ({"head_epochs": -1}, "head_epochs"),
        ({"freeze": "yes"}, "True or False"),
        ({"weights": "absent.safetensors"}, "absent.safetensors"),
        ({"weights": "table.safetensors"}, "takes one image, and this one takes (N, 5)"),
        ({"weights": "fixed.safetensors", "image_size": 9}, "only on images of 4 x 4"),
        ({"weights": "other.safetensors"}, "not a ResNet's"),
    ],
)
def test_refusals(finetune, settings, words):
    dense = [{"type": "all2all_relu", "output_sample_shape": 3}, BACKBONE[-1]]
    save_model(Net.from_layers(dense, (5,)), "table.safetensors")
    save_model(Net.from_layers(dense, (4, 4, 3)), "fixed.safetensors")
    save_file(ResNet18().layer1.state_dict(), "other.safetensors")
    assert words in finetune(**settings).refusal()


def test_it_has_its_own_layers():
    with pytest.raises(ConfigError, match="StandardWorkflow"):
        FineTuning(weights=None, layers=BACKBONE)


def test_arrays_get_the_models_crop_and_resume_with_it(finetune, rng):
    net = Net.from_layers(BACKBONE, (10, 12, 3))
    sizing = Sizing((10, 12), (12, 12), "shortest_edge")
    told = net.signature.with_input(resize=sizing, mean=9, std=70, channel_order="BGR")
    save_model(net.with_signature(told), "told.safetensors")
    np.savez("d.npz", x_train=rng.integers(256, size=(12, 6, 9, 3), dtype=np.uint8), y_train=[0, 1] * 6)
    words, settings = ("--data", "d.npz"), {"weights": "told.safetensors", "epochs": 3, "mirror": True}
    outcome = finetune(*words, "--out", "whole", **settings)
    steps = load_model("whole", device="numpy").preprocessing.pipeline
    assert [step["type"] for step in steps] == ["resize", "center_crop", "reverse_channels", "normalize"]
    assert list(steps[0]["size"]) == [12, 18] and "warning" not in outcome.err
    with interrupted_in(4):
        assert finetune(*words, "--out", "run", **settings).code == 130
    resumed = finetune(*words, "-w", "run", **settings)
    assert resumed.results["weights_sha256"] == outcome.results["weights_sha256"]


def advised(outcome):
    """The overrides that a refusal names."""
    found = re.findall(r"'root\.[^']*'|root\.\S*\w", outcome.refusal())
    return [word.strip("'") for word in found]


def test_advice_on_stray_files_can_be_followed(finetune):
    Path("photos/red/notes.xml").write_text("<notes/>")
    assert (words := advised(finetune(epochs=1))) and finetune(*words, epochs=1).code == 0


@pytest.mark.parametrize("data", ["masked", "masked/images/ages.csv"])
def test_advice_on_masks_and_numbers_can_be_followed(finetune, rng, data):
    for folder, shape, top in (("images", (10, 12, 3), 256), ("masks", (10, 12), 2)):
        Path("masked", folder).mkdir(parents=True)
        for number in range(8):
            Image.fromarray(rng.integers(top, size=shape, dtype=np.uint8)).save(
                f"masked/{folder}/{number}.png"
            )
    if data != "masked":
        Path(data).write_text("file,age\n" + "".join(f"{n}.png,{20 + 1.5 * n}\n" for n in range(8)))
    words = advised(finetune("--data", data, epochs=1))
    outcome = finetune("--data", data, "--out", "run", *words, epochs=1)
    assert words and outcome.code == 0 and "Images are not mirrored" in outcome.err
    answers = load_model("run", device="numpy").predict("masked/images/0.png")
    assert answers.shape == (1, 10, 12, 2) if data == "masked" else 15 < answers.item() < 35


def test_a_start_takes_no_weights_for_samples_whose_sizes_only_multiply_alike(cli, rng):
    Path("flat.py").write_text(TINY.replace("root.tiny.layers,", f"{FLAT},"))
    for name, shape in (("wide", (4, 6, 1)), ("tall", (6, 4, 1))):
        np.savez(f"{name}.npz", x_train=rng.random((9, *shape)), y_train=np.arange(9) % 2)
    assert cli("flat.py", "-a", "numpy", "--data", "wide.npz", "--out", "wide").code == 0
    outcome = cli("flat.py", "-a", "numpy", "--data", "tall.npz", "--start-from", "wide")
    assert "in 1 of 2 layers" in outcome.err and "(4, 6) there and (6, 4) here" in outcome.err


def test_arrays_from_0_to_1_count_as_the_same_images_and_other_scales_are_refused(finetune, rng):
    images, answers = rng.integers(256, size=(12, 10, 12, 3), dtype=np.uint8), []
    for name, x in (("bytes", images), ("shares", images / 255), ("centred", images / 128 - 1)):
        np.savez(f"{name}.npz", x_train=x, y_train=[0, 1] * 6)
        outcome = finetune("--data", f"{name}.npz", "--out", name, epochs=2, mirror=False)
        if name != "centred":
            answers.append(load_model(name, device="numpy").predict(x))
    np.testing.assert_allclose(*answers, atol=1e-4)
    assert finetune("--data", "centred.npz", *advised(outcome), epochs=1).code == 0
    assert finetune("-w", "shares", "--data", "shares.npz", epochs=3).code == 0
    x = load_model("shares", device="numpy").preprocessing.transform(images / 255)
    assert_close(x, load_model("bytes", device="numpy").preprocessing.transform(images))


@pytest.mark.parametrize(("columns", "count"), [("a,b", 2), ("b,a", 1)])
def test_a_start_takes_no_weights_for_other_columns(cli, rng, columns, count):
    Path("flat.py").write_text(TINY.replace("root.tiny.layers,", f"{FLAT},"))
    for name, header in (("first", "a,b"), ("second", columns)):
        rows = (f"{a},{b},{'no' if a < b else 'yes'}\n" for a, b in rng.random((20, 2)))
        Path(f"{name}.csv").write_text(f"{header},label\n{''.join(rows)}")
    assert cli("flat.py", "-a", "numpy", "--data", "first.csv", "--out", "first").code == 0
    outcome = cli("flat.py", "-a", "numpy", "--data", "second.csv", "--start-from", "first")
    assert outcome.code == 0 and f"in {count} of 2 layers" in outcome.err
