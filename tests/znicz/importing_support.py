"""A few operators, imported and held to onnxruntime."""

import numpy as np
import onnxruntime
from hypothesis import settings
from onnx import helper

from tests.support import assert_close
from veles_lite.importing.builder.trials import FREE_BATCH, build

BATCH = 3
#: Each example reads its model several times, and starts several sessions.
fewer_examples = settings(max_examples=-(-settings().max_examples // 3))


def by_onnxruntime(operator, *inputs, **attributes):
    given = {f"x{place}": np.asarray(x) for place, x in enumerate(inputs)}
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


def imported(program, inputs, parameters=None, batch_sizes=FREE_BATCH):
    """`program` takes what applies an operator, and the others by name. `inputs` are shapes of samples."""

    def read(graph):
        given = {name: graph.input(name, (graph.batch_size, *shape)) for name, shape in inputs.items()}
        given |= {name: graph.constant(x, name, learned=True) for name, x in (parameters or {}).items()}
        with graph.reading("It", "here"):
            graph.output("y", program(graph.node, **given))

    return build(read, inputs, batch_sizes)


def assert_imports(program, inputs, parameters=None, oracle=by_onnxruntime):
    """Gives the layers' types. The output is linear in each parameter, so a difference gives its gradient."""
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
