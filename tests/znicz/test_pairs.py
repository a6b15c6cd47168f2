"""The direct product in pairs of 16-bit values: the portable twins, and the processor's instructions."""

import numpy as np
import pytest

from tests.support import Layer, assert_close, device_for
from tests.znicz.test_passes import RAGGED
from veles_lite.memory import Array
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.product import pairs, passes, product_cpu
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.spec import Choice, PassSpec, rounded

KINDS = ("forward", "transposed", "gradient")
DENSE = Geometry(61, 200, 43)


def choice_for(arithmetic="int16", width=8, chunk=512, splits=1):
    return Choice("direct", width, 4, max(2, width // 4), chunk, splits, arithmetic=arithmetic)


def spec_for(kind, g, device=None, precision="fast", **fields):
    unit = Layer("activation_relu", device or device_for("cpu"), np.ones((1, 4), "f4")).forward
    return PassSpec(unit, kind, g, np.dtype("f4"), precision, **fields)


def operands_for(kind, g, rng):
    first = rng.standard_normal(g.output_shape if kind == "transposed" else g.input_shape, "f4")
    return first, rng.standard_normal(g.output_shape if kind == "gradient" else g.weights_shape, "f4")


def compute(spec, choice, first, second, bias=None, addend=None):
    """Return the result of a second launch, which may use what the first has packed."""
    launch, result = passes.build(spec, choice), Array(np.zeros(spec.result_shape, "f4"))
    first, second, bias, addend = (x if x is None else Array(x.copy()) for x in (first, second, bias, addend))
    for _ in range(2):
        result.assign(np.nan)
        launch(first, second, *([result] if spec.kind == "gradient" else [bias, result, addend]))
    return np.array(result)


def exactly(kind, g, *operands, precision="ieee"):
    with np.errstate(all="ignore"):
        return g.numpy_pass(kind, *(rounded(x, precision).astype(float) for x in operands))


def assert_as_exact_as_bfloat16(found, kind, g, *operands):
    """Each row of the result is judged alone, so a large row cannot hide the error of a small one."""
    exact, coarse = (exactly(kind, g, *operands, precision=name) for name in ("ieee", "bfloat16"))
    is_finite = np.isfinite(exact)
    np.testing.assert_array_equal(found[~is_finite], exact[~is_finite])
    with np.errstate(invalid="ignore"):
        error, allowed = (np.linalg.norm(np.where(is_finite, x - exact, 0), axis=-1) for x in (found, coarse))
    assert (error <= allowed).all(), np.max(error / allowed)


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setattr(pairs, "instructions", lambda device: [])


@pytest.mark.kernels
@pytest.mark.parametrize("kind", KINDS)
def test_edges_and_a_row_in_float32(portable, rng, kind):
    g = RAGGED._replace(batch=1, channels=19, filters=17)
    first, second = operands_for(kind, g, rng)
    (second if kind == "gradient" else first)[0, 1, 1, 1] = 1e30
    found = compute(spec_for(kind, g), choice_for(chunk=64), first, second)
    exact = exactly(kind, g, first, second)
    assert_close(found / np.maximum(abs(exact), 10), exact / np.maximum(abs(exact), 10), 2e-3)


def random_geometry(rng):
    def axis():
        taps = int(rng.integers(1, 4))
        before, after = rng.integers(taps, size=2).tolist()
        return Axis(int(rng.integers(taps, 10)), taps, int(rng.integers(1, 3)), 1, before, after)

    groups, (channels, filters) = int(rng.integers(1, 3)), rng.integers(16, 90, 2).tolist()
    return Geometry(int(rng.integers(1, 6)), groups * channels, groups * filters, axis(), axis(), groups)


@pytest.mark.parametrize(
    ("arithmetic", "width"),
    [
        ("int16", 8),
        ("bfloat16", 16),
        pytest.param("int16", 16, marks=pytest.mark.full),
        pytest.param("bfloat16", 8, marks=pytest.mark.full),
    ],
)
def test_any_shape_with_any_tiles_and_cores(monkeypatch, rng, arithmetic, width):
    monkeypatch.setattr(product_cpu, "_LEAST_CORE_COST", 1)
    monkeypatch.setattr(product_cpu, "_LEAST_CORE_ROWS", 8)
    for kind in KINDS * 12:
        monkeypatch.setattr(product_cpu, "_TILE_BYTES", int(rng.choice([4096, 262144])))
        g, is_gradient = random_geometry(rng), kind == "gradient"
        device = device_for("cpu", cores=int(rng.choice([1, 2, 5])))
        fields = {"activation": Activation("relu"), "keeps_packed_weights": bool(rng.integers(2))}
        spec = spec_for(kind, g, device, **({} if is_gradient else fields))
        splits = int(rng.integers(1, 3)) if is_gradient else 1
        choice = choice_for(arithmetic, width, int(rng.choice([16, 100, 512])), splits)
        operands = operands_for(kind, g, rng)
        expected = exactly(kind, g, *operands, precision="bfloat16" if arithmetic == "bfloat16" else "ieee")
        terms = []
        if not is_gradient:
            terms = [rng.standard_normal(shape, "f4") for shape in (expected.shape[-1], expected.shape)]
            expected = np.maximum(expected + sum(terms), 0)
        assert_close(
            compute(spec, choice, *operands, *terms), expected, 1e-3 if arithmetic == "int16" else 1e-5
        )


def test_each_instruction_agrees_with_its_portable_twin(monkeypatch, rng):
    found = pairs.instructions(device_for("cpu"))
    if not found:
        pytest.skip("This processor has no instruction for pairs.")
    operands = operands_for("forward", DENSE, rng)
    for instruction in found:
        results = []
        for available in ([instruction], []):
            monkeypatch.setattr(pairs, "instructions", lambda device, available=available: available)
            choice = choice_for(instruction.arithmetic, instruction.width)
            assert (
                f"USE_{instruction.name.upper()}" in pairs.defines(spec_for("forward", DENSE), choice)
            ) == bool(available)
            results.append(compute(spec_for("forward", DENSE), choice, *operands))
        assert_close(*results, 0 if instruction.arithmetic == "int16" else 1e-6)


def outlier_that_meets_small_weights(a, b):
    a[:, 5] *= 1e4
    b[:, 5] *= 1e-4


def outlier_in_one_column(a, b):
    a[:, 7] = 0
    b[3, 7] = 1e5


def outliers_everywhere(a, b):
    a *= np.exp(3 * np.random.default_rng(1).standard_normal(a.shape))


def rows_of_all_sizes(a, b):
    a *= np.logspace(-30, 30, len(a))[:, None]


def columns_of_all_sizes(a, b):
    b *= np.logspace(-30, 30, len(b))[:, None]


def zeros(a, b):
    a[::2] = b[::3] = a[:, :150] = 0


def only_zeros(a, b):
    b[...] = 0


def largest_possible_sums(a, b):
    a[...], b[...] = 1.001, -3.003


def not_finite_in_a(a, b):
    a[1, 3], a[9, 199], a[20, :2], a[60, 0], b[2] = np.inf, np.nan, (np.inf, -np.inf), -np.inf, 0


def not_finite_in_b(a, b):
    b[1, 3], b[42, 199], a[2] = np.inf, np.nan, 0


@pytest.mark.parametrize(
    "spoil",
    [
        outlier_that_meets_small_weights,
        outlier_in_one_column,
        outliers_everywhere,
        rows_of_all_sizes,
        columns_of_all_sizes,
        zeros,
        only_zeros,
        largest_possible_sums,
        not_finite_in_a,
        not_finite_in_b,
    ],
)
def test_int16_is_as_exact_as_bfloat16(rng, spoil):
    """Each pass computes ``a @ b.T``, from operands in its own layouts."""
    rows, steps, columns = DENSE[:3]
    a, b = rng.standard_normal((rows, steps), "f4"), rng.standard_normal((columns, steps), "f4")
    spoil(a, b)
    for spec, *operands in (
        (spec_for("forward", DENSE), a, b),
        (spec_for("forward", DENSE, keeps_packed_weights=True), a, b),
        (spec_for("transposed", Geometry(rows, columns, steps)), a, b.T),
        (spec_for("gradient", Geometry(steps, columns, rows)), b.T, a.T),
    ):
        found = compute(spec, choice_for(), *operands)
        assert_as_exact_as_bfloat16(found, spec.kind, spec.geometry, *operands)


def test_ordinary_rows_are_narrowed_whatever_their_neighbours_hold(rng):
    (x, weights), spec = operands_for("forward", DENSE, rng), spec_for("forward", DENSE)
    before = compute(spec, choice_for(), x, weights)
    errors = np.abs(before - exactly("forward", DENSE, x, weights)).max(-1)
    assert errors.min() > 1e-3, "These rows were computed in float32."
    x[::2] = np.nan
    np.testing.assert_array_equal(compute(spec, choice_for(), x, weights)[1::2], before[1::2])


def test_an_unproven_instruction_is_off_unless_asked_for(monkeypatch):
    monkeypatch.setattr(pairs, "processor_flags", lambda: {each.flag for each in pairs.INSTRUCTIONS})
    monkeypatch.delenv("VELES_LITE_UNPROVEN_INSTRUCTIONS", raising=False)
    device = device_for("cpu", vector_width=16)
    assert [each.name for each in pairs.instructions(device)] == ["vpmaddwd"]
    monkeypatch.setenv("VELES_LITE_UNPROVEN_INSTRUCTIONS", "1")
    assert pairs.instructions(device) == list(pairs.INSTRUCTIONS)
    assert not pairs.instructions(device_for("gpu"))


@pytest.mark.full
@pytest.mark.parametrize("instruction", pairs.INSTRUCTIONS, ids=lambda each: each.flag)
def test_each_instruction_assembles(monkeypatch, instruction):
    """Any x86 processor can make the machine code, though it may not run it."""
    if "avx2" not in pairs.processor_flags():
        pytest.skip("This is no x86 processor with AVX2.")
    device = device_for("cpu", vector_width=instruction.width)
    monkeypatch.setattr(device, "has_avx512", instruction.width == 16)
    monkeypatch.setattr(pairs, "instructions", lambda device: [instruction])
    spec = spec_for("forward", DENSE._replace(filters=64), device)
    passes.build(spec, choice_for(instruction.arithmetic, instruction.width))
    (binary,) = spec.unit.program_.handle.binaries
    assert b"\x7fELF" in binary


@pytest.mark.parametrize("ratio", [0.6, 0.95])
def test_pairs_are_chosen_only_if_they_were_measured_to_be_clearly_quicker(monkeypatch, tmp_path, ratio):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path))
    monkeypatch.setattr(pairs, "forms", lambda spec: [("int16", 8)] if spec.precision == "fast" else [])
    timed = []

    def median_seconds(launchers, seconds):
        timed.append(launchers)
        return {choice: ratio if choice.is_in_pairs else 1 for choice in launchers}

    monkeypatch.setattr(passes, "_median_seconds", median_seconds)
    device, large = device_for("cpu", vector_width=8), Geometry(512, 256, 256)
    assert passes.choose(spec_for("forward", large, device)).is_in_pairs == (ratio < 0.9)
    assert passes.choose(spec_for("gradient", large, device)).is_in_pairs == (ratio < 0.9)
    assert len(timed) == 1
    assert not passes.choose(spec_for("forward", large._replace(filters=16), device)).is_in_pairs
    assert not passes.choose(spec_for("forward", large, device, "ieee")).is_in_pairs
    # A resumed run keeps its arithmetic, whatever is the quickest now.
    assert passes.choose(spec_for("forward", large, device), recorded=vars(choice_for())) == choice_for()
