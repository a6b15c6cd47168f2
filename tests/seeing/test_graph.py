"""Drawings of a workflow, with and without Graphviz."""

import json
import subprocess
from xml.etree import ElementTree

import pytest
from PIL import Image

from tests.support import needs_program
from tests.training.nets import workflow_of
from veles_lite.error import ConfigError
from veles_lite.mutable import Bool
from veles_lite.units import TrivialUnit
from veles_lite.workflow import Workflow

NAME = '<b>$x_1$</b> & "q" \\N'


def nested():
    outer = Workflow()
    first = TrivialUnit(outer, name=NAME).link_from(outer.start_point)
    first.ready, first.late, first.count = Bool(), Bool(), 3
    inner = Workflow(outer, name="inner").link_from(first)
    second = TrivialUnit(inner, name="bell\a").link_from(inner.start_point).link_attrs(first, ("n", "count"))
    second.gate_skip = ~(first.ready & first.late) | first.late
    inner.end_point.link_from(second)
    outer.end_point.link_from(inner).gate_block = first.late
    TrivialUnit(outer, name="unreached")
    return outer


def texts_of(svg):
    return [node.text.strip() for node in ElementTree.fromstring(svg).findall(".//{*}text") if node.text]


def test_graphviz_reads_every_link():
    workflow = workflow_of()
    text, path = workflow.generate_graph()
    done = subprocess.run([needs_program("dot"), "-Tjson0"], input=text.encode(), capture_output=True)
    assert (done.returncode, done.stderr, path) == (0, b"", None)
    graph = json.loads(done.stdout)
    names = [node["label"].partition("<b>")[2].partition(" </b>")[0] for node in graph["objects"]]
    control, data = set(), set()
    for edge in graph["edges"]:
        ends = (names[edge["tail"]], names[edge["head"]])
        if edge.get("dir") == "back":
            ends = ends[::-1]
        (data if edge.get("style") == "dashed" else control).add(ends)
    assert control == {(source.name, unit.name) for unit in workflow for source in unit.links_from}
    assert data == {(link.source.name, unit.name) for unit in workflow for link in unit.data_links.values()}
    assert "minibatch_data → input" in text and "skipped if decision.gd_skip" in text
    assert "dashed" not in workflow.generate_graph(with_data_links=False)[0]


def test_a_large_graph_names_its_distant_data_links(tmp_path):
    needs_program("dot")
    workflow = workflow_of([{"type": "all2all", "output_sample_shape": 2}] * 60 + [{"type": "softmax"}])
    workflow.generate_graph(tmp_path / "graph.svg")
    texts = texts_of((tmp_path / "graph.svg").read_text(encoding="utf-8"))
    assert any(text.startswith("from all2all_1: input, output, weights") for text in texts)
    assert texts.count("output → input") == 60


def test_images_keep_names_as_text(tmp_path):
    needs_program("dot")
    for name in ("graph.svg", "graph.PNG"):
        assert nested().generate_graph(tmp_path / name)[1] == str(tmp_path / name)
    assert min(Image.open(tmp_path / "graph.PNG").size) > 100
    gate = f"skipped if not ({NAME}.ready and {NAME}.late) or {NAME}.late"
    assert {NAME, "inner", "bell\\x07", "unreached", gate} <= set(
        texts_of((tmp_path / "graph.svg").read_text())
    )


def test_without_graphviz_there_are_dot_files_and_notebook_images(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    text, _ = nested().generate_graph(tmp_path / "graph.dot")
    assert (tmp_path / "graph.dot").read_text(encoding="utf-8") == text
    with pytest.raises(ConfigError, match=r"apt install graphviz.*graph\.dot"):
        nested().generate_graph(tmp_path / "graph.png")
    with pytest.raises(ConfigError, match=r"must end in \.dot"):
        nested().generate_graph(tmp_path / "graph.py")
    assert {NAME, "inner", "unreached"} <= set(texts_of(nested()._repr_svg_()))
    svg = (workflow := workflow_of())._repr_svg_()
    assert {unit.name for unit in workflow} | {"blocked if tester.complete"} <= set(texts_of(svg))
    assert svg.count("marker-end") == sum(len(unit.links_from) for unit in workflow)
