"""How well the workflow of ``new`` does on real data, beside a peer where there is one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split

from veles_lite import prng
from veles_lite.cli import main
from veles_lite.znicz.blocks import small_net
from veles_lite.znicz.standard_workflow import StandardWorkflow

pytestmark = pytest.mark.full
DIGITS = np.load(Path(__file__).parents[2] / "workflows/data/mnist_sample.npz")


@pytest.fixture
def new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["new", "mine"])

    def run(data, *words):
        assert (
            main(["mine.py", "--data", str(data), "--result-file", "results.json", "-v", "warning", *words])
            == 0
        )
        return json.loads(Path("results.json").read_text())["test_metrics"]

    return run


def test_digits_on_noisy_backgrounds(new, rng):
    for part, count in (("train", 400), ("test", 100)):
        for n, digits in enumerate(DIGITS[f"x_{part}"][: 2 * count].reshape(count, 2, 28, 28, 1) / 255):
            patches = Image.fromarray(rng.integers(0, 200, (6, 6, 3), np.uint8)).resize((64, 64))
            pixels, mask = np.asarray(patches) + rng.normal(0, 25, (64, 64, 3)), np.zeros((64, 64), bool)
            for ink, (top, left) in zip(digits, rng.integers(0, 36, (2, 2)), strict=True):
                box = np.s_[top : top + 28, left : left + 28]
                pixels[box] += ink * (rng.integers(150, 256, 3) - pixels[box])
                mask[box] |= ink[..., 0] > 0.5
            for folder, values in (("images", pixels.clip(0, 255)), ("masks", 255 * mask)):
                Path("data", part, folder).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values.astype(np.uint8)).save(f"data/{part}/{folder}/{n}.png")
    moves = "root.mine.pipeline=[{'type': 'random_translate', 'padding': 4}, 'random_horizontal_flip']"
    print(found := new("data", moves))
    assert found["mean_iou"] >= 0.9


def test_rand_hie_beside_gradient_boosting(new):
    """The mean over five splits, since a test set has only 113 positives."""
    from statsmodels.datasets import randhie

    table = randhie.load_pandas().data
    table["often"], net_score, peer_score = (table.pop("mdvis") >= 15).astype(int), [], []
    Path("data").mkdir()
    for seed in range(5):
        train, test = train_test_split(table, test_size=0.25, random_state=seed, stratify=table["often"])
        for name, part in (("train", train), ("test", test)):
            part.to_csv(f"data/{name}.csv", index=False)
        found = new("data")
        net_score.append((found["roc_auc"], found["balanced_accuracy"]))
        peers = (
            HistGradientBoostingClassifier(class_weight=each, random_state=0) for each in (None, "balanced")
        )
        probabilities = [
            x.fit(train.iloc[:, :-1], train["often"]).predict_proba(test.iloc[:, :-1])[:, 1] for x in peers
        ]
        scores = [
            (metrics.roc_auc_score(test["often"], x), metrics.balanced_accuracy_score(test["often"], x > 0.5))
            for x in probabilities
        ]
        peer_score.append(scores)
    net_score, peer_score = np.mean(net_score, 0), np.mean(peer_score, 0).max(0)
    print(net_score, peer_score)
    assert net_score[0] > peer_score[0] - 0.02 and net_score[1] > peer_score[1] - 0.03


def test_tags_beside_the_same_net_in_pytorch():
    """Which digits a pair shows, from the same weights and in the same order."""
    arrays = {}
    for part in ("train", "test"):
        pairs = DIGITS[f"x_{part}"].reshape(-1, 2, 28, 28)
        arrays[f"x_{part}"] = np.concatenate([pairs[:, 0], pairs[:, 1]], 2)
        arrays[f"y_{part}"] = np.eye(10)[DIGITS[f"y_{part}"].reshape(-1, 2)].max(1)
    prng.seed(0)
    workflow = StandardWorkflow(
        layers=[*small_net((28, 56, 1)), {"type": "all2all"}],
        loader_name="arrays",
        loader_config={"arrays": arrays, "minibatch_size": 25, "validation_ratio": 0, "shuffle_limit": 0},
        loss_function="binary",
        gd_config={"optimizer": "adam", "learning_rate": 0.002},
        decision_config={"max_epochs": 8},
    )
    workflow.initialize()
    weights = [torch.tensor(values, requires_grad=True) for values in workflow.net.state_dict().values()]
    workflow.run()

    def net(images):
        x = torch.tensor(images / np.float32(255))[:, None]
        for filters, bias in (weights[:2], weights[2:4]):
            x = torch.conv2d(x, filters.view(len(bias), 3, 3, -1).permute(0, 3, 1, 2), bias, padding=1)
            x = torch.max_pool2d(x.relu(), 2)
        x = (x.permute(0, 2, 3, 1).flatten(1) @ weights[4].T + weights[5]).relu()
        return x @ weights[6].T + weights[7]

    optimizer = torch.optim.Adam(weights, 0.002)
    for start in [*range(0, len(arrays["x_train"]), 25)] * 8:
        optimizer.zero_grad()
        target = torch.tensor(arrays["y_train"][start : start + 25]).float()
        torch.nn.functional.binary_cross_entropy_with_logits(
            net(arrays["x_train"][start : start + 25]), target
        ).backward()
        optimizer.step()
    peer_score = metrics.f1_score(
        arrays["y_test"], net(arrays["x_test"]).detach().numpy() >= 0, average="micro"
    )
    print(net_score := workflow.gather_results()["test_metrics"]["micro_f1"], peer_score)
    assert net_score > 0.9 and net_score == pytest.approx(peer_score, abs=0.01)
