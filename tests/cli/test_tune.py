import json

import numpy as np
import pytest

from tests.support import Layer, device_for
from veles_lite.cli import main
from veles_lite.znicz.compute.product import passes

WORKFLOW = """
import numpy as np
from veles_lite.znicz.standard_workflow import StandardWorkflow

def run(load, main):
    arrays = {"x_train": np.zeros((40, 7), np.float32), "y_train": np.arange(40) % 7}
    layers = [{"type": "softmax"}]
    load(StandardWorkflow, layers=layers, loader_name="arrays", loader_config={"arrays": arrays})
    main()
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path))
    return tmp_path / "tuning"


def make_layer():
    x = np.ones((2, 5, 4, 7), np.float32)
    return Layer("conv", device_for("cpu"), x, n_kernels=7, kx=3, ky=3, padding=1).forward


def test_tune_keeps_a_winner_for_each_pass(tmp_path, cache, capsys):
    (tmp_path / "net.py").write_text(WORKFLOW)
    assert main(["tune", str(tmp_path / "net.py"), "--candidates", "2"]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["forward", "gradient"]
    assert len(list(cache.glob("*.json"))) == 2


def test_a_wrong_candidate_is_rejected_and_the_winner_is_used_later(cache, monkeypatch):
    unit = make_layer()
    assert not cache.exists()
    (spec,) = unit.pass_specs()
    default, rival = passes.shortlist(spec, "auto", 2)
    build = passes.build
    with monkeypatch.context() as patch:
        patch.setattr(
            passes, "build", lambda spec, choice: print if choice == default else build(spec, choice)
        )
        outcome = passes.tune(spec, [default, rival])
    assert (outcome.winner, outcome.rejected) == (rival, [default])
    assert make_layer().kernel_choices["forward"] == vars(rival) != unit.kernel_choices["forward"]


@pytest.mark.parametrize(
    "damage", [lambda text: text[:20], lambda text: json.dumps(json.loads(text) | {"rows": 99})]
)
def test_a_damaged_record_falls_back_to_the_default(cache, damage):
    unit = make_layer()
    (spec,) = unit.pass_specs()
    passes.remember(spec, passes.shortlist(spec, "auto", 2)[1])
    (record,) = cache.glob("*.json")
    record.write_text(damage(record.read_text()))
    assert make_layer().kernel_choices == unit.kernel_choices


def test_a_shared_shape_is_tuned_for_the_layer_that_may_use_any_algorithm(tmp_path, monkeypatch, capsys):
    conv = {"type": "conv", "n_kernels": 16, "kx": 3, "ky": 3, "padding": 1}
    layers = [conv | {"algorithm": algorithm} for algorithm in ("direct", "auto", "winograd")]
    workflow = WORKFLOW.replace("(40, 7)", "(40, 8, 8, 16)").replace("layers = [", f"layers = {layers} + [")
    (tmp_path / "net.py").write_text(workflow)
    offered = []

    def last_direct_wins(spec, choices):
        offered.append((spec.kind, {choice.algorithm for choice in choices}))
        direct = [choice for choice in choices if choice.algorithm == "direct"]
        return passes.Outcome((direct or choices)[-1], 1.0, 1.0, [])

    monkeypatch.setattr(passes, "tune", last_direct_wins)
    assert main(["tune", str(tmp_path / "net.py")]) == 0
    assert offered[0][0] == "forward" and offered[0][1] >= {"direct", "winograd"}
    assert "forward pass of conv_3 keeps its default" in capsys.readouterr().err
