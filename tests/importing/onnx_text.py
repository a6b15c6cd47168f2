"""Small ONNX files, from the onnx package's text form."""

import numpy as np
import onnx
import onnxruntime

from tests.support import assert_close
from veles_lite import import_model


def model_of(graph, opset=18, producer="", **tensors):
    """`graph` is such as ``(float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }``, perhaps with functions.

    An initializer is an array, or the shape of random numbers.
    """
    rng = np.random.default_rng(0)
    header = f'<ir_version: 10, producer_name: "{producer}", opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} net {graph}")
    for name, x in tensors.items():
        array = rng.standard_normal(x, np.float32) if isinstance(x, tuple) else np.asarray(x)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def function(text, opset=18):
    return f'<domain: "own", opset_import: ["": {opset}, "own": 1]> {text}'


def saved(folder, model, **options):
    onnx.save(model, path := folder / "model.onnx", **options)
    return path


def agreeing(path, example=None, tolerance=1e-5):
    """Import the file, assert that it agrees with onnxruntime on a batch of 5, and return the net."""
    net, rng = import_model(path, example), np.random.default_rng(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # Some round.
    session = onnxruntime.InferenceSession(path, options)
    (end,) = session.get_inputs()
    size = end.shape[0] if isinstance(end.shape[0], int) else 2
    x = rng.standard_normal((5 * size, *(end.shape if example is None else example.shape)[1:]), np.float32)
    x = x.astype(np.float16) if "16" in end.type else x
    expected = np.concatenate([session.run(None, {end.name: part})[0] for part in np.split(x, 5)])
    assert_close(net.run(x[:5], device="numpy"), expected[:5], tolerance)
    return net
