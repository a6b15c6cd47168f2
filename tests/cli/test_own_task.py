"""A task that one file outside the package defines works in every command."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.server import serving
from tests.seeing.helpers import page_in
from veles_lite import load_model

ANGLES = """
import numpy as np
from veles_lite.tasks import Metric, Task

class Angles(Task):
    NAME, NOUN, SPEC = "angles", "degrees", ".1f"
    METRICS = {"degrees_off": Metric("degrees off", ".2f", is_error=True)}

    @classmethod
    def encode(cls, given):
        radians = np.radians(super().encode(given)[0])
        return np.hstack([np.cos(radians), np.sin(radians)]), []

    def decode(self, answers):
        return np.degrees(np.arctan2(answers[:, 1], answers[:, 0])) % 360

    def measure(self, answers, targets):
        gaps = np.abs(self.decode(answers) - self.decode(targets))
        return {"degrees_off": np.minimum(gaps, 360 - gaps).mean()}
"""
# This task is like object detection: a sample has any number of targets, which move with the augmentation,
# and the net's output has another shape than the targets.
SPOTS = """
import numpy as np
from zope.interface import implementer
from veles_lite.accelerated_units import INumpyUnit
from veles_lite.loader import FullBatchLoader
from veles_lite.tasks import Gallery, Metric, Task
from veles_lite.znicz.evaluator import Evaluator
from veles_lite.znicz.standard_workflow import StandardWorkflow

SIDE = 8

def heat(targets):
    maps = np.zeros((len(targets), SIDE, SIDE, 1), np.float32)
    for sample, spot in zip(*np.nonzero(targets[..., 0] >= 0)):
        maps[sample, *(targets[sample, spot] * SIDE).astype(int)] = 1
    return maps

@implementer(INumpyUnit)
class HeatLoss(Evaluator):
    def numpy_run(self):
        maps, logits = heat(self.target.mem), self.output.mem
        self.losses.assign((np.logaddexp(0, logits) - maps * logits).sum((1, 2, 3)))
        self.err_output.assign(1 / (1 + np.exp(-logits)) - maps)

class Spots(Task):
    NAME, LOSS, ACTIVATION = "spots", HeatLoss, "sigmoid"
    LOCATES, SUFFIX, MEDIA_TYPE = True, ".txt", "text/plain"
    METRICS = {"all_found": Metric("all found", ".1%")}

    @classmethod
    def encode(cls, given):
        targets = np.full((len(given.values), max(map(len, given.values)), 2), -1.0)
        for row, spots in zip(targets, given.values):
            row[: len(spots)] = spots
        return targets, []

    @classmethod
    def moved(cls, targets, regions):
        places = (targets - regions[:, None, :2]) / (regions[:, None, 2:] - regions[:, None, :2])
        is_seen = ((targets >= 0) & (places >= 0) & (places < 1)).all(2, keepdims=True)
        return np.where(is_seen, places, -1)

    @classmethod
    def output_shape(cls, target_shape, class_count):
        return SIDE, SIDE, 1

    def decode(self, answers):
        return answers > 0.5

    def measure(self, answers, targets):
        return {"all_found": (self.decode(answers) == heat(targets)).all((1, 2, 3)).mean()}

    def in_image(self, answer, frame):
        corner, end = np.reshape(frame.region, (2, 2))
        return corner + (np.argwhere(answer[..., 0] > 0.5) + 0.5) / SIDE * (end - corner)

    def columns(self):
        return ["y", "x"]

    def rows(self, answer, frame):
        return self.in_image(answer, frame).tolist()

    def record(self, answer, frame):
        return {"spots": self.in_image(answer, frame)}

    def file(self, answer, frame):
        return "".join(f"{y:g} {x:g}\\n" for y, x in self.in_image(answer, frame)).encode()

    def gallery(self, are_images):
        return Gallery("overlays", "Spots", Metric("number of wrong pixels", ".0f"))

    def judge(self, answers, targets):
        true, found = heat(targets) > 0, self.decode(answers)
        return (true != found).sum((1, 2, 3)), true, found

    def drawn(self, image, value):
        return np.where(value, [1, 0, 0], image)

class Sky(FullBatchLoader):
    MAPPING = "sky"

    def load_data(self):
        rng, self.class_lengths = np.random.default_rng(0), [10, 0, 40]
        self.original_targets = np.empty(50, object)
        for n in range(50):
            self.original_targets[n] = (rng.integers(0, SIDE, (n % 4, 2)) + 0.5) / SIDE
        maps = [heat(spots[None])[0] for spots in self.original_targets]
        self.original_data = 255 * np.array(maps, np.uint8)

def run(load, main):
    pipeline = ["random_horizontal_flip", {"type": "random_translate", "padding": 2}]
    load(StandardWorkflow, layers=[{"type": "dense", "learning_rate": 0.5}], loader_name="sky",
         loader_config={"targets": "spots", "pipeline": pipeline, "minibatch_size": 4},
         decision_config={"max_epochs": 4})
    main()
"""
OWN = ("--workflow", "mine.py", "-a", "numpy")


def largest_angle_between(first, second):
    return np.abs((np.subtract(first, second) + 180) % 360 - 180).max()


@pytest.fixture
def winds(cli, own_formats, rng):
    """Writes a table of winds from near north, where a task that averaged 359 and 1 degrees would fail."""
    cli("new", "mine")
    Path("mine.py").write_text(Path("mine.py").read_text() + ANGLES)
    degrees = rng.normal(0, 40, 200).round() % 360
    north, east = (rng.uniform(1, 2, 200) * [np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]).round(
        3
    )
    rows = "".join(f"{a},{b},{c:g}\n" for a, b, c in zip(north, east, degrees, strict=True))
    Path("winds.csv").write_text(f"north,east,heading\n{rows}")
    Path("new.csv").write_text("north,east\n1.5,-0.026\n1.5,0.026\n1.0,1.0\n")


def test_inspect_takes_it(cli, winds):
    told = cli("inspect", "winds.csv", "--targets", "angles", "--workflow", "mine.py").out
    assert "Predicts the column 'heading' as angles." in told


def test_it_trains_reports_predicts_and_serves(cli, winds):
    words = ("--data", "winds.csv", "root.mine.targets=angles", "-a", "numpy", "--epochs", 30, "--out", "run")
    results = (outcome := cli("mine.py", *words)).results
    off = [epoch["validation_metrics"]["degrees_off"] for epoch in results["epochs"]]
    assert results["best_by"] == "degrees_off" and off[results["best_epoch"] - 1] == min(off) < 5
    assert results["validation_baseline"]["degrees_off"] > 15
    assert "guessing the mean gives: degrees off" in outcome.err

    page = page_in(Path("run"))
    assert page["metrics"].rows()[:2] == [["", "degrees off"], ["This net", f"{off[-1]:.2f}"]]
    true, predicted = np.array([row[2:4] for row in page["predictions"].rows()[1:]], float).T
    assert len(true) == 12 and largest_angle_between(true, predicted) < 30 and true.max() > 10

    assert cli("predict", "run", "new.csv", *OWN, "-o", "out.json").code == 0
    degrees = [record["degrees"] for record in json.loads(Path("out.json").read_text())]
    assert largest_angle_between(degrees, [359, 1, 45]) < 6
    printed = cli("predict", "run", "new.csv", *OWN).out.split()
    assert printed[:2] == ["input", "degrees"] and printed[3::2] == [f"{value:.1f}" for value in degrees]
    assert largest_angle_between(load_model("run", device="numpy").predict_classes("new.csv"), degrees) < 1e-3
    with serving(Path("run").resolve(), "--workflow", Path("mine.py").resolve(), "-a", "numpy") as server:
        served = server.ask("/predict", Path("new.csv").read_bytes()).json["predictions"]
    assert largest_angle_between([record["degrees"] for record in served], degrees) < 1e-3

    command = [sys.executable, "-m", "veles_lite", "predict", "run", "new.csv", "-a", "numpy"]
    unaware = subprocess.run(command, capture_output=True, text=True)
    assert unaware.returncode == 2 and "'angles'" in unaware.stderr and "--workflow" in unaware.stderr


def test_folds_and_a_resumed_run_keep_its_metric(cli, winds):
    words = ("mine.py", "--data", "winds.csv", "root.mine.targets=angles", "-a", "numpy")
    assert "Over 2 folds: degrees off" in cli(*words, "--epochs", 2, "--folds", 2).out
    first = cli(*words, "--epochs", 2, "--out", "run").results
    resumed = cli("mine.py", "-w", "run", "-a", "numpy", "--epochs", 3).results
    assert (
        resumed["epochs"][:2] == first["epochs"]
        and "degrees_off" in resumed["epochs"][2]["validation_metrics"]
    )


def test_a_search_is_scored_by_its_metric_whatever_that_is_named(cli, winds):
    workflow = Path("mine.py")
    workflow.write_text(
        workflow.read_text()
        .replace("degrees_off", "elastic")  # This contains "last", which is a special value of best_by.
        .replace("decision_config={", 'decision_config={"best_by": "elastic", ')
    )
    Path("space.py").write_text("from veles_lite.search import Range\nroot.mine.epochs = Range(1, 1, 2)")
    words = ("mine.py", "space.py", "--data", "winds.csv", "root.mine.targets=angles", "-a", "numpy")
    assert "with a validation degrees off of" in cli(*words, "--optimize", 1).out


def test_targets_of_any_number_with_files_of_their_own(cli, own_formats):
    Path("mine.py").write_text(SPOTS)
    results = cli("mine.py", "-a", "numpy", "--out", "run").results
    assert results["test_metrics"] == {"all_found": 1} and results["best_by"] == "all_found"
    section = page_in(Path("run"))["masks"]
    assert section.all("h2")[0].text == "Spots" and len(section.all("img")) == 3 * (5 + 8)

    Path("new").mkdir()
    for name, spots in (("two", [(1, 2), (6, 5)]), ("none", [])):
        sky = np.zeros((8, 8), np.uint8)
        for spot in spots:
            sky[spot] = 255
        Image.fromarray(sky).save(f"new/{name}.png")
    assert cli("predict", "run", "new", *OWN, "-o", "spots.csv").code == 0
    rows = list(csv.reader(Path("spots.csv").read_text().splitlines()))
    assert rows == [["input", "y", "x"], ["new/two.png", "1.5", "2.5"], ["new/two.png", "6.5", "5.5"]]
    assert cli("predict", "run", "new", *OWN, "-o", "spots.json").code == 0
    assert [len(record["spots"]) for record in json.loads(Path("spots.json").read_text())] == [0, 2]
    assert cli("predict", "run", "new", *OWN, "-o", "found").code == 0
    assert [Path("found", name).read_text() for name in ("none.txt", "two.txt")] == ["", "1.5 2.5\n6.5 5.5\n"]
    assert "would overwrite found/none.txt" in cli("predict", "run", "new", *OWN, "-o", "found").refusal()
