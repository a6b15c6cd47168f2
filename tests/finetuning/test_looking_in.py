"""Features, and what ``inspect`` says of a model."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from tests.finetuning.conftest import BACKBONE
from tests.snapshots.conftest import WIRED
from tests.snapshots.support import images, write_workflow
from tests.support import assert_close
from veles_lite import load_model, save_model
from veles_lite.error import ConfigError
from veles_lite.net import Net


def test_any_layer_gives_its_own_output_though_prediction_folds_it(device, rng):
    net = Net.from_layers(BACKBONE, (6, 6, 3))
    net.load_state_dict({name: rng.uniform(0.5, 1, array.shape) for name, array in net.state_dict().items()})
    state, x = net.state_dict(), rng.standard_normal((5, 6, 6, 3)).astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3, 3), (1, 2, 3)).reshape(5, 4, 4, 27)
    stem = windows @ state["stem/weights"].T + state["stem/bias"]
    standard = (stem - state["norm/running_mean"]) / np.sqrt(state["norm/running_var"] + 1e-5)
    norm = np.maximum(standard * state["norm/weights"] + state["norm/bias"], 0)
    model = load_model(net, device=device, batch_size=3)
    for layer, expected in (("input", x), ("stem", stem), ("norm", norm), (None, norm.mean((1, 2)))):
        assert_close(model.features(x, layer), expected)
    assert_close(model.predict(x), model.features(x) @ state["fc/weights"].T + state["fc/bias"])
    with pytest.raises(ConfigError, match="Did you mean 'stem'"):
        model.features(x, "stam")


def test_the_features_of_a_hand_wired_net(cli):
    write_workflow("wired.py", WIRED)
    np.savez("data.npz", **images())
    assert cli("wired.py", "-a", "numpy", "--out", "run").code == 0
    model, x = load_model("run", device="numpy", workflow="wired.py"), images()["x_test"]
    head = model.trained.executable.units["layer#2"]
    powers = np.exp(model.features(x) @ head.weights.mem.T + head.bias.mem)
    assert_close(powers / powers.sum(1, keepdims=True), model.predict(x))
    np.save("x.npy", x)
    assert cli("predict", "run", "x.npy", "--workflow", "wired.py", "-o", "f.npy", "--features").code == 0
    assert_close(np.load("f.npy"), model.features(x))


def test_features_on_the_command_line(cli, finetune):
    assert finetune("--out", "run", epochs=1).code == 0
    Path("photos/red/0.png").rename("=cmd.png")
    model, command = (
        load_model("run", device="numpy"),
        ("predict", "run", "=cmd.png", "photos", "-a", "numpy"),
    )
    names, samples = model.read(command[2:4])
    for file in ("f.csv", "f.json", "f.npy"):
        assert "features for 18 samples" in cli(*command, "--features", "-o", file).err
    heading, *rows = csv.reader(Path("f.csv").read_text().splitlines())
    assert heading == ["input", *(f"feature_{n}" for n in range(4))] and rows[0][0] == "'=cmd.png"
    records = json.loads(Path("f.json").read_text())
    assert [record["input"] for record in records] == names
    for found in (np.load("f.npy"), [row[1:] for row in rows], [record["features"] for record in records]):
        assert np.array_equal(np.array(found, np.float32), model.features(samples))

    assert "first 8 of 320 features" in cli(*command, "--features", "stem").err
    assert "after the inputs" in cli("predict", "run", "--features", "=cmd.png", "photos").refusal()
    assert "would overwrite the input" in cli(*command, "f.npy", "--features", "-o", "f.npy").refusal()


def test_inspect_tells_what_fine_tuning_would_do(cli):
    odd = [layer | {"name": "\x1b[2Jpool"} if layer["name"] == "drop" else layer for layer in BACKBONE]
    save_model(Net.from_layers(odd, (10, 12, 3)), "odd.safetensors")
    text = cli("inspect", "odd.safetensors", "--size", 20).out
    assert "5 layers and 155 parameters" in text and "N x 20 x 20 x 3 (NHWC)" in text and "\x1b" not in text
    assert "replaces the head 'fc', which reads 4 features" in text and "are assumed" in text

    save_model(Net.from_layers(BACKBONE[-1:], (5,)), "table.safetensors")
    outcome = cli("inspect", "table.safetensors")
    assert outcome.code == 0 and "fc     All2All" in outcome.out and "takes one image" in outcome.out


def test_a_deep_net_stays_readable_and_its_names_stay_text(finetune):
    deep = [{"type": "batch_norm", "name": f"<b>\x1b[2Jblock.{number}"} for number in range(80)]
    save_model(Net.from_layers([BACKBONE[0], deep, BACKBONE[2:]], (4, 4, 3)), "deep.safetensors")
    log = finetune("--out", "run", weights="deep.safetensors", epochs=1).err
    assert "(70 more, which" in log and log.count("block.") == 10 and "\x1b" not in log
    assert finetune("--dry-run", "exec", weights="deep.safetensors").err.count("block.") == 80
    page = Path("run/report.html").read_text("utf-8")
    assert "<b>\\x1b" not in page and "\x1b" not in page and "&lt;b&gt;\\x1b[2Jblock.40" in page
    graph = page[page.index('id="graph"') :]
    assert ">77 more units<" in graph and graph.count("<rect") < 40 and ">updater<" in graph
