"""The direct product alone, in each of its passes, beside as many multiply-adds that stay in registers."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks import machine, peer
from benchmarks.timing import Row, Work, compare
from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import OpenCLDevice
from veles_lite.memory import Array
from veles_lite.znicz.compute.product import passes
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.spec import PassSpec
from veles_lite.znicz.compute.product.stacks import Product, Stack

_TARGET = 0.85
_FLOAT = np.dtype(np.float32)
#: A square product of this side keeps a CPU busy, and one of the second a card.
_LARGE_FOR_A_CPU, _LARGE_FOR_A_CARD = 1024, 4096
#: These are layers of ResNet-50 at batch 8: the image's side, channels, filters, kernel size and stride.
_LAYERS = ((56, 64, 256, 1, 1), (14, 1024, 256, 1, 1), (7, 512, 2048, 1, 1), (28, 256, 256, 3, 2))
#: These are products of ViT-Ti at batch 16.
_TOKENS, _SCORES = (16, 3, 197, 64), (16, 3, 197, 197)
_ATTENTION = {
    "scores": Product(Stack(_TOKENS), Stack(_TOKENS, True), _SCORES),
    "mixing": Product(Stack(_SCORES), Stack(_TOKENS), _TOKENS),
    "gradient": Product(Stack(_SCORES, True), Stack(_TOKENS), _TOKENS),
}


def rows(device: OpenCLDevice) -> Iterator[Row]:
    unit = machine.probe(device)
    size = _LARGE_FOR_A_CPU if device.kind == "CPU" else _LARGE_FOR_A_CARD
    one = Axis(1, 1)
    g = Geometry(size, size, size, one, one)
    yield _row(f"Dense, {size} x {size} x {size}", g.flops, _convolution(unit, g, "forward"), device)
    for side, channels, filters, taps, stride in _LAYERS:
        axis = Axis(side, taps, stride, before=taps // 2, after=taps // 2)
        g = Geometry(8, channels, filters, axis, axis)
        for kind in ("forward", "transposed", "gradient"):
            name = f"{taps}x{taps}/{stride}, {side} px, {channels} to {filters}, {kind}"
            yield _row(name, g.flops, _convolution(unit, g, kind), device)
    for name, product in _ATTENTION.items():
        shapes = product.left.shape, product.right.shape, product.shape
        work = _checked(unit, product.build(unit, _FLOAT), product.by_numpy, shapes)
        yield _row(f"Attention, {name}", product.flops, work, device)


def _convolution(unit: AcceleratedUnit, g: Geometry, kind: str) -> Work:
    spec = PassSpec(unit, kind, g, _FLOAT)
    run = passes.build(spec, passes.choose(spec, "direct"))
    shapes = {
        "forward": (g.input_shape, g.weights_shape, g.output_shape),
        "transposed": (g.output_shape, g.weights_shape, g.input_shape),
        "gradient": (g.input_shape, g.output_shape, g.weights_shape),
    }
    without_bias = run if kind == "gradient" else lambda a, b, result: run(a, b, None, result)
    return _checked(unit, without_bias, lambda a, b: g.numpy_pass(kind, a, b), shapes[kind])


def _checked(
    unit: AcceleratedUnit, run: Callable[..., None], expected: Callable[..., np.ndarray], shapes: tuple
) -> Work:
    rng = np.random.default_rng(0)
    a, b, result = (Array(rng.standard_normal(shape, _FLOAT)) for shape in shapes)
    run(a, b, result)
    peer.require_agreement("A product", result.mem.ravel(), expected(a.mem, b.mem).ravel())
    return Work(lambda: run(a, b, result), unit.device.sync)


def _row(name: str, flops: int, ours: Work, device: OpenCLDevice) -> Row:
    peak = {"the peak": machine.multiplying(device, flops)}
    return compare(name, ours, peak, target=_TARGET, flops=flops, rounds=11, round_seconds=0.05)
