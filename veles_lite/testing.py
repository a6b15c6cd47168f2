"""`check_layer`, which tests a layer of your own against its NumPy definition in one call."""

from __future__ import annotations

import contextlib
import importlib.util
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.backends import Device, NumpyDevice, OpenCLDevice
from veles_lite.export.saving import save
from veles_lite.importing import import_net
from veles_lite.memory import Array
from veles_lite.net import Net
from veles_lite.net.parameters import Parameters
from veles_lite.net.registry import gradient_class, mapping_of
from veles_lite.net.running import Mode, build_executable
from veles_lite.net.state import node_from_unit
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = ["check_layer"]

#: To imitate a short last minibatch, this many rows are added, with a value that must not affect the results.
_UNUSED_ROWS, _UNUSED_ROW_VALUE = 2, 7.0
_NOT_FINITE = (
    "a part of it is not written, the inputs lie outside the layer's domain, "
    "or the gradient unit reads more than backward_reads says"
)
#: The first run of an executable may pack weights, and the second is the one that is recorded.
_RUNS_BEFORE_A_REPLAY = 2
#: Each gradient is compared with central differences along this many random directions, with this step.
_DIRECTIONS, _STEP = 3, 1e-6

#: Outputs, gradients and states, each under the words by which an error message names it.
Results = dict[str, np.ndarray]


def check_layer(layer: Any, input_shape: Any, *, tolerance: float = 1e-4) -> None:
    """Raise `AssertionError` unless a layer is right on both backends, in its gradients, and once saved.

    `layer` is an entry of a layer list, a type, or a forward class. `input_shape` begins with the batch,
    and is filled with normal draws; an ndarray is used as it is, and a list gives several inputs.
    `tolerance` is for float32, as a share of the largest value.
    """
    if not isinstance(layer, Mapping):
        layer = {"type": layer if isinstance(layer, str) else mapping_of(layer)[0]}
    is_several = isinstance(input_shape, list | tuple) and np.ndim(input_shape[0]) > 0
    given = input_shape if is_several else [input_shape]
    rng = np.random.default_rng(0)
    inputs = [
        np.asarray(x if isinstance(x, np.ndarray) else rng.standard_normal(x), np.float32) for x in given
    ]
    shapes = [x.shape for x in inputs]
    net, float64_net = (_single_layer_net(layer, shapes, dtype) for dtype in (np.float32, np.float64))
    # Starting values such as 0 and 1 would hide mistakes.
    state, (node,) = net.state_dict(), net.nodes
    for key in (f"{node.name}/{name}" for name in node.parameters):
        state[key] += rng.uniform(0.1, 0.4, state[key].shape)
    for each in (net, float64_net):
        each.load_state_dict(state)
    output_shape = len(inputs[0]), *net.value_of(node.name).sample_shape
    output_gradient = rng.standard_normal(output_shape).astype(np.float32)

    expected = _run_step(float64_net, NumpyDevice(), inputs, output_gradient)
    for what, values in expected.items():
        _require(bool(np.isfinite(values).all()), f"{what} is not finite with NumPy: {_NOT_FINITE}.")
    _check_gradients(float64_net, inputs, output_gradient, expected, rng)
    devices: dict[str, Device] = {"NumPy": NumpyDevice()}
    devices |= {f"the {name} kernels": OpenCLDevice(profile=name, zero_copy=False) for name in ("cpu", "gpu")}
    for name, device in devices.items():
        for unused_rows, batch in ((0, "a full batch"), (_UNUSED_ROWS, "a batch with spare rows")):
            for what, found in _run_step(net, device, inputs, output_gradient, unused_rows).items():
                _compare(f"{what}, with {name} on {batch},", found, expected[what], tolerance)
    # A static layer promises to launch the same kernels in each run, so prediction may replay them.
    if node.unit_class.TRAITS.static:
        _check_replay(net, devices["the cpu kernels"], inputs, tolerance)
    _check_saving(net, inputs, tolerance)


def _single_layer_net(layer: Mapping[str, Any], shapes: Sequence[Sequence[int]], dtype: Any) -> Net:
    samples = {f"input {index}": shape[1:] for index, shape in enumerate(shapes)}
    return Net.from_layers([{"name": "layer", **layer, "inputs": list(samples)}], samples, dtype=dtype)


def _run_step(
    net: Net, device: Device, inputs: list[np.ndarray], output_gradient: np.ndarray, unused_rows: int = 0
) -> Results:
    """Return the results of a training step and of an evaluation.

    The result arrays are first filled with NaN, so that a value which the layer fails to write shows.
    """
    (node,), count = net.nodes, len(output_gradient)
    has_gradient = gradient_class(str(node.type)) is not None
    mode = Mode(
        count + unused_rows, training=True, backward=has_gradient, of_inputs=has_gradient, shares_memory=False
    )
    executable = build_executable(Parameters(net, device), mode)
    (unit,), (output,) = executable.units.values(), executable.outputs
    gradients = executable.gradient_arrays
    for array in (output, *(array for _, array in gradients)):
        array.assign(np.nan)
    for array, values in zip(executable.inputs, inputs, strict=True):  # The output may be a view of these.
        array.assign(_UNUSED_ROW_VALUE)
        array[:count] = values
    unit.batch_size = count
    unit.run()
    _require(bool(np.isfinite(output.mem[count:]).all()), "The spare rows of the output are not finite.")
    results = {"The output in training": np.array(output[:count])}
    if executable.gradient_units is not None:
        executable.fill_errors([output_gradient], _UNUSED_ROW_VALUE)
        (err_output,), (gd,) = executable.errors, executable.gradient_units.units
        before = np.array(err_output)
        with _without_undeclared_reads(gd, [*executable.inputs, output]):
            gd.run()
        _require(np.array_equal(err_output, before), "The gradient unit has changed its err_output.")
    for key, array in gradients:
        results[f"The gradient of {key!r}"] = np.array(array[:count] if key in net.inputs else array)
    state = node_from_unit(node, unit, with_state=True).state or {}
    arrays = {key: value for key, value in state.items() if isinstance(value, np.ndarray)}
    results |= {f"The state {key!r} after training": value for key, value in arrays.items()}
    unit.training = False
    unit.run()
    return results | {"The output in evaluation": np.array(output[:count])}


@contextlib.contextmanager
def _without_undeclared_reads(gd: GradientDescentBase, arrays: list[Array]) -> Iterator[None]:
    """Fill with NaN those `arrays` that `gd` has promised not to read, since a plan would reuse them."""
    accesses = gd.accesses()
    owners = {array.root for array in (arrays if accesses is None else accesses.reads)}
    unread = [array for array in arrays if array.root not in owners and array.dtype.kind == "f"]
    saved = [np.array(array) for array in unread]
    for array in unread:
        array.assign(np.nan)
    yield
    for array, values in zip(unread, saved, strict=True):
        array.assign(values)


def _check_replay(net: Net, device: Device, inputs: list[np.ndarray], tolerance: float) -> None:
    """Check that a static layer is right once its launches have been recorded on other samples."""
    executable = build_executable(Parameters(net, device), Mode(len(inputs[0])))
    for _ in range(_RUNS_BEFORE_A_REPLAY):
        executable.run([x[::-1] for x in inputs])
    what = "The output of replayed launches, which the trait 'static' allows,"
    _compare(what, executable.run(inputs)[0], net.run(*inputs, device="numpy"), tolerance)


def _check_gradients(
    net: Net, inputs: list[np.ndarray], output_gradient: np.ndarray, found: Results, rng: np.random.Generator
) -> None:
    """Compare the gradients with central differences.

    Each run uses a fresh copy of the net, so that a random layer draws the same numbers every time.
    """
    origin = net.state_dict() | {name: x.astype(float) for name, x in zip(net.inputs, inputs, strict=True)}

    def loss(key: str, change: np.ndarray) -> float:
        values, moved = origin | {key: origin[key] + change}, net.replace()
        moved.load_state_dict({name: values[name] for name in values if name not in net.inputs})
        output = moved.run(*(values[name] for name in net.inputs), device="numpy", training=True)
        return float((output * output_gradient).sum())

    for key in origin:
        if (gradient := found.get(f"The gradient of {key!r}")) is None:
            continue
        for direction in rng.standard_normal((_DIRECTIONS, *gradient.shape)):
            slope = (loss(key, _STEP * direction) - loss(key, -_STEP * direction)) / (2 * _STEP)
            claimed = float((gradient * direction).sum())
            _require(
                bool(abs(slope - claimed) <= 1e-6 * np.linalg.norm(gradient) + 1e-8),
                f"NumPy's gradient of {key!r} gives the slope {claimed:.6g}, and differences {slope:.6g}.",
            )


def _check_saving(net: Net, inputs: list[np.ndarray], tolerance: float) -> None:
    """Check that the trained layer gives the same output after it is saved, and after it is exported."""
    mode = Mode(len(inputs[0]), training=True, shares_memory=False)
    executable = build_executable(Parameters(net, NumpyDevice()), mode)
    (node,), (unit,) = net.nodes, executable.units.values()
    for array, values in zip(executable.inputs, inputs, strict=True):
        array.assign(values)
    for training in (True, False):
        unit.training = training
        unit.run()
    trained = net.replace(node_from_unit(node, unit, with_state=True))
    with tempfile.TemporaryDirectory() as folder:
        save(trained, path := Path(folder, "layer.safetensors"))
        what = "The output of the saved layer, which has only its PARAMETERS and STATE,"
        _compare(what, import_net(path, None).run(*inputs, device="numpy"), unit.output.mem, tolerance)
        has_onnx_form = unit.export_onnx is not None or unit.to_onnx is not None
        if has_onnx_form and all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            save(trained, path := Path(folder, "layer.onnx"))
            session = importlib.import_module("onnxruntime").InferenceSession(path.read_bytes())
            (output,) = session.run(
                None, {x.name: v for x, v in zip(session.get_inputs(), inputs, strict=True)}
            )
            _compare("The output of the ONNX form", output, unit.output.mem, tolerance)


def _compare(what: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    _require(found.shape == expected.shape, f"{what} has the shape {found.shape}, not {expected.shape}.")
    is_finite = np.isfinite(found).all() and np.isfinite(expected).all()
    _require(bool(is_finite), f"{what} is not finite: {_NOT_FINITE}.")
    error, largest = np.abs(found - expected).max(initial=0), np.abs(expected).max(initial=0)
    _require(error <= tolerance * largest, f"{what} is off by {error:.3g}, where values reach {largest:.3g}.")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)
