"""Each of the onnx package's cases passes or is refused by name, and the manual says how many do which."""

import random
import re
from pathlib import Path

import onnx
import pytest

from tests.importing import conformance
from veles_lite.importing.builder.registry import READERS

PINNED = conformance.pinned()
#: Other releases have other cases, of which none may be wrong either.
RELEASE = "1.24"
IS_PINNED = onnx.__version__.startswith(f"{RELEASE}.")
MODULES = conformance.modules()
#: These take seconds, to make or to run.
SLOW = {"attention", "groupedmatmul", "layernormalization", "lppool", "maxpool", "softmax_cross_entropy_loss"}
SLOW |= {"averagepool", "causal_conv_with_state", "gemm", "negativeloglikelihoodloss", "resize"}
CLAIMED = sorted(set(PINNED).intersection(MODULES))
QUICK = random.Random(0).sample([name for name in CLAIMED if name not in SLOW], 40)
MANUAL = (Path(__file__).parents[2] / "docs" / "importing.rst").read_text()


def full_but(quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.full) for name in MODULES]


def check(module, path, device):
    counts = conformance.counted(conformance.cases_of(module), path / "case.onnx", device)
    if IS_PINNED:
        assert (counts if counts.passed else None) == PINNED.get(module)


@pytest.mark.parametrize("module", full_but(QUICK))
def test_on_numpy(tmp_path, module):
    check(module, tmp_path, "numpy")


@pytest.mark.full
@pytest.mark.parametrize("module", CLAIMED)
def test_on_opencl(tmp_path, ocl_device, module):
    check(module, tmp_path, ocl_device)


def test_a_sample_on_opencl(tmp_path, ocl_device):
    modules = random.Random(ocl_device.profile).sample(
        [name for name in QUICK if not PINNED[name].refused], 3
    )
    cases = [conformance.cases_of(module)[0] for module in modules]
    assert conformance.counted(cases, tmp_path / "case.onnx", ocl_device).passed == 3 or not IS_PINNED


@pytest.mark.full
@pytest.mark.parametrize("module", CLAIMED)
def test_the_twins_that_are_spelled_out_are_not_wrong(tmp_path, module):
    conformance.counted(conformance.cases_of(module, spelled_out=True), tmp_path / "case.onnx", "numpy")


def test_a_wrong_result_is_seen(tmp_path, monkeypatch):
    from veles_lite.znicz.compute.formula.primitives import PRIMITIVES

    monkeypatch.setitem(PRIMITIVES, "floor", PRIMITIVES["round"])
    with pytest.raises(AssertionError, match="test_floor"):
        check("floor", tmp_path, "numpy")


def test_the_manual_lists_the_operators_and_the_counts():
    passing = {name for counts in PINNED.values() for name in counts.operators.split(",")}
    read, others = (set(text.split()) for text in re.findall(r"``([A-Z]\w+(?:\s+[A-Z]\w+){3,})``", MANUAL))
    assert read | others == passing and not others & {*READERS.load()}
    assert read == set(filter(onnx.defs.has, READERS.load())) or not IS_PINNED
    first, second, refused = (sum(counts[place] for counts in PINNED.values()) for place in (1, 2, 3))
    numbers = (
        rf"onnx {RELEASE} has {first + second + refused:,} .* {first + second:,} pass.* {refused} are refused"
    )
    assert re.search(rf"{numbers}.* {first:,} .* {second} ", " ".join(MANUAL.split()))
