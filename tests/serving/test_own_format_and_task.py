"""A format and a task that the file of ``--workflow`` defines, and the tensors of an imported net."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.server import INFER, binary, form, serving
from tests.serving.test_page import browser, shown  # noqa: F401
from tests.support import assert_close
from veles_lite import import_model, save_model

OWN = """
import dataclasses
import numpy as np
from veles_lite.loader import Batch, Dataset, Format, Options, option
from veles_lite.tasks import Task
from veles_lite.znicz.standard_workflow import StandardWorkflow

@dataclasses.dataclass
class WalkOptions(Options):
    backwards: bool = option(False, "whether the steps are undone", parse=bool, for_inputs=True)

@dataclasses.dataclass(frozen=True)
class Walks(Format):
    NAME, TITLE, SUFFIXES = "walks", "walks", (".walk",)

    @classmethod
    def open(cls, source):
        (file,) = source.take(source.files)
        steps = cls.steps(file)
        return Dataset(steps, steps[:, :2] - steps[:, 2:], cls())

    @staticmethod
    def steps(file):
        walks = file.read_bytes().decode().split()
        return np.array([[walk.count(way) for way in "NESW"] for walk in walks], np.float32)

    def read(self, files, reading):
        for file in files:
            steps = self.steps(file)
            yield Batch([], np.roll(steps, 2, 1) if reading.options(WalkOptions).backwards else steps)

    def working_bytes(self, upload):
        return 1 << 40 if upload.name == "endless.walk" else 0

class Bearings(Task):
    NAME, NOUN, SUFFIX, MEDIA_TYPE = "bearings", "degrees", ".txt", "text/plain"

    def decode(self, answers):
        return np.degrees(np.arctan2(answers[:, 1], answers[:, 0]))

    def served(self, answer, frame):
        return super().served(answer, frame) | {"end": answer, "note": "<b>far</b>"}

    def file(self, answer, frame):
        return b"%.0f degrees" % self.decode(answer[None])[0]

def run(load, main):
    load(StandardWorkflow, layers=[{"type": "all2all"}],
         gd_config={"learning_rate": 0.05, "gradient_moment": 0.9},
         loader_config={"data_path": "all.walk", "targets": "bearings", "minibatch_size": 8},
         decision_config={"max_epochs": 30})
    main()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("walks"), np.random.default_rng(0)
    (folder / "own.py").write_text(OWN)
    walks = ("".join(rng.choice(list("NESW"), rng.integers(1, 6))) for _ in range(80))
    (folder / "all.walk").write_text("\n".join(walks))
    words = ["own.py", "-a", "numpy", "--out", "run", "-v", "error"]
    subprocess.run([sys.executable, "-m", "veles_lite", *words], cwd=folder, check=True)
    with serving(folder / "run", "-a", "numpy", "--workflow", folder / "own.py") as server:
        yield server


def test_the_format_reads_and_the_task_answers(server):
    described = server.ask("/predict").json
    assert described["gives"] == "bearings" and described["files"][0] == "walks"
    for query, expected in (("", [45, 90]), ("?backwards=true", [-135, -90])):
        records = server.ask(f"/predict{query}", *form({"a.walk": b"NENE EE"})).json["predictions"]
        assert [record["input"] for record in records] == ["a.walk[0]", "a.walk[1]"]
        assert [record["degrees"] for record in records] == pytest.approx(expected, abs=1)
    assert records[1]["end"] == pytest.approx([0, -2], abs=0.05)
    assert "true or false" in server.ask("/predict?backwards=maybe", b"NE").json["error"]
    assert server.ask("/predict", *form({"endless.walk": b"N"})).status == 413


def test_the_tasks_file_is_given_by_its_media_type(server):
    reply = server.ask("/predict", b"NE", {"Accept": "text/plain"})
    assert reply.body == b"45 degrees" and reply.headers["Content-Type"].startswith("text/plain")
    assert server.ask("/predict", b"NE NE", {"Accept": "text/plain"}).status == 406
    assert server.ask("/predict", b"NE", {"Accept": "image/png"}).status == 406


@pytest.mark.parametrize(
    ("accept", "body", "media_type"),
    [
        ("text/plain, */*", b"NE", "text/plain"),
        ("*/*, Text/Plain; charset=utf-8", b"NE", "text/plain"),
        ("application/json;q=0.5, text/plain;q=0.9", b"NE", "text/plain"),
        ("image/png, text/plain", b"NE", "text/plain"),
        ("application/json, text/plain, */*", b"NE", "application/json"),
        ("text/plain;q=0.5, */*", b"NE", "application/json"),
        ("text/plain;q=0", b"NE", "application/json"),
        ("text/plain;q=high", b"NE", "application/json"),
        ("text/html", b"NE", "application/json"),
        ("image/png, */*", b"NE", "application/json"),
        ("text/plain, */*", b"NE NE", "application/json"),
    ],
)
def test_accept_may_list_and_weigh_media_types(server, accept, body, media_type):
    reply = server.ask("/predict", body, {"Accept": accept})
    assert reply.status == 200 and reply.headers["Content-Type"].startswith(media_type)


def test_the_page_lists_the_tasks_fields(browser, server, tmp_path):  # noqa: F811
    (tmp_path / "a.walk").write_text("NE")
    browser.get(f"http://127.0.0.1:{server.port}/")
    (drop,) = shown(browser, "#drop")
    assert "Drop walks" in drop.text
    drop.find_element("id", "file").send_keys(str(tmp_path / "a.walk"))
    cells = [cell.text for cell in shown(browser, "td")]
    assert cells[::2] == ["degrees", "end", "note"] and cells[-1] == "<b>far</b>"
    assert float(cells[1]) == pytest.approx(45, abs=1)


def test_a_net_with_a_signature_takes_pixels_and_its_sources_tensors(tmp_path, rng):
    module = torch.nn.Conv2d(3, 4, 3)
    net = import_model(module, torch.zeros(1, 3, 6, 5))
    signature = net.signature.with_input(mean=(100.0,) * 3, std=(50.0,) * 3, resize="stretch")
    save_model(net.with_signature(signature), path := tmp_path / "net.safetensors")
    pixels = rng.integers(0, 256, (3, 6, 5, 3)).astype(np.float32)
    tensors = np.ascontiguousarray((pixels.transpose(0, 3, 1, 2) - 100) / 50)
    expected = module(torch.from_numpy(tensors)).detach().numpy()
    with serving(path, "-a", "numpy") as server:
        assert server.ask("/v2/models/model").json["inputs"][0]["datatype"] == "UINT8"
        raw = server.ask(INFER, *binary("samples", pixels))
        as_in_source = server.ask(INFER, *binary(signature.input.name, tensors))
    assert_close(raw.tensor, expected.transpose(0, 2, 3, 1).ravel(), 1e-5)
    assert_close(as_in_source.tensor, expected.ravel(), 1e-5)
    head = json.loads(as_in_source.body[: int(as_in_source.headers["Inference-Header-Content-Length"])])
    assert head["outputs"][0]["name"] == signature.output.name
