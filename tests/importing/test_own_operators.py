"""Users teach both importers an operator, with the decorators that the built-in operators use."""

import numpy as np
import onnx
import pytest
import torch

import veles_lite
from veles_lite.error import BadFormatError
from veles_lite.importing.builder import known, reads, registry, translates

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


@torch.library.custom_op("teaching::relu", mutates_args=())
def shifted(x: torch.Tensor) -> torch.Tensor:
    return x + 1


shifted.register_fake(torch.empty_like)


class Shifted(torch.nn.Module):
    def forward(self, x):
        return shifted(x)


@pytest.fixture(autouse=True)
def forget_what_was_taught(monkeypatch):
    for table in (registry.READERS, registry.TRANSLATORS):
        monkeypatch.setattr(table, "_functions", dict(table.load()))


@pytest.fixture
def file(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 20, "teaching" : 1]>
    model (float[N, 4] x) => (float[N, 4] y) <float by = {3}> { y = teaching.Shift <times = 2.0> (x, by) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_an_operator_of_another_library_is_not_taken_for_pytorchs_of_the_same_name():
    with pytest.raises(BadFormatError, match="teaching::relu"):
        veles_lite.import_model(Shifted(), X)


def test_a_translator_imports_a_custom_operator_of_pytorch():
    translates("teaching::relu")(lambda call, x: call.formula("x0 + 1", x))
    np.testing.assert_array_equal(veles_lite.import_model(Shifted(), X).run(X, device="numpy"), X + 1)


def test_a_reader_imports_an_operator_of_another_domain(file):
    with pytest.raises(BadFormatError, match=r"teaching\.Shift"):
        veles_lite.import_model(file)

    @reads("teaching.Shift")
    def read(graph, x, by, *, times):
        return graph.formula("x0 + x1", x, known(by) * times)

    np.testing.assert_array_equal(veles_lite.import_model(file).run(X, device="numpy"), X + 6)


def test_a_declaration_outlasts_the_loading_of_the_built_in_ones(tmp_path, monkeypatch):
    table = registry.OperatorTable("plugged_in")
    (tmp_path / "plugged_in").mkdir()
    (tmp_path / "plugged_in" / "family.py").write_text(
        "from veles_lite.importing.builder import reads\nreads('Relu', 'Abs')(abs)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "READERS", table)
    reads("Relu")(max)
    assert table.load() == {"Relu": max, "Abs": abs}
