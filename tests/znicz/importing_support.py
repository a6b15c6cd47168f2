"""Imports small graphs of ONNX operators, and compares the nets with onnxruntime."""

import numpy as np
import onnxruntime
from hypothesis import settings
from onnx import helper

from tests.support import assert_close
from veles_lite.importing.builder.trials import TRIAL_BATCH_SIZES, build
from veles_lite.support.arithmetic import ceil_div

BATCH = 3
#: Each example reads its model several times, and starts several sessions.
fewer_examples = settings(max_examples=ceil_div(settings().max_examples, 3))


def by_onnxruntime(operator, *inputs, **attributes):
    given = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs)}
    ends = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None)
        for n, x in given.items()
    ]
    node = helper.make_node(operator, list(given), ["y"], **attributes)
    graph = helper.make_graph([node], "one", ends, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, given)[0]


def imported(program, inputs, parameters=None, batch_sizes=TRIAL_BATCH_SIZES):
    """Return the net of ``program(node, **inputs, **parameters)``, where ``node`` applies an operator.

    `inputs` has the shape of a sample for each input.
    """

    def read(graph):
        given = {name: graph.input(name, (graph.batch_size, *shape)) for name, shape in inputs.items()}
        given |= {name: graph.constant(x, name, learned=True) for name, x in (parameters or {}).items()}
        with graph.reading("It", "here"):
            graph.output("y", program(graph.node, **given))

    return build(read, inputs, batch_sizes)


def assert_imports(program, inputs, parameters=None, oracle=by_onnxruntime):
    """Assert that the imported net has the oracle's output and gradients, and return its layers' types.

    The output is linear in each parameter, so a finite difference gives the exact gradient.
    """
    rng = np.random.default_rng(0)
    data = {name: rng.standard_normal((BATCH, *shape), np.float32) for name, shape in inputs.items()}
    state = {name: rng.standard_normal(shape, np.float32) for name, shape in (parameters or {}).items()}
    net, expected = imported(program, inputs, state), program(oracle, **data, **state)
    assert_close(net.run(*data.values(), device="numpy"), expected)
    for_one_sample = imported(program, inputs, state, batch_sizes=[1])
    assert_close(for_one_sample.run(*data.values(), device="numpy"), expected)
    np.testing.assert_equal(net.state_dict(), state)
    errors = rng.standard_normal(expected.shape, np.float32)
    gradients = net.gradients(*data.values(), err_output=errors, device="numpy")
    assert gradients.keys() == state.keys()
    for name, gradient in gradients.items():
        step = rng.standard_normal(gradient.shape, np.float32)
        change = program(oracle, **data, **state | {name: state[name] + step}) - expected
        assert abs((change * errors).sum() - (gradient * step).sum()) < 1e-4 * np.abs(change * errors).sum()
    return [node.type for node in net.nodes]
