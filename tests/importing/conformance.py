"""The onnx package's cases for single operators, as models that take a batch.

Few cases have a batch axis of their own, so each is tried in up to four ways. Either its first axis is the
batch, or a batch axis is put before it. Either only its first input is data, or all similar inputs are too;
the other inputs become initializers. `python -m tests.importing.conformance` prints the counts that
conformance.txt should hold.
"""

import functools
import importlib
import logging
import pkgutil
import re
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as definitions

import veles_lite
from veles_lite.error import BadFormatError

AS_IT_IS, AS_A_SAMPLE = "as it is", "as a sample"


def modules():
    """Return the names of onnx's modules of cases. Most hold the cases of one operator."""
    return [module.name for module in pkgutil.iter_modules(definitions.__path__) if not module.ispkg]


class Counts(NamedTuple):
    operators: str
    as_it_is: int
    only_as_a_sample: int
    refused: int

    @property
    def passed(self):
        return self.as_it_is + self.only_as_a_sample


def pinned():
    """Return the expected counts by module. Modules in which no case passes are left out."""
    lines = map(str.split, Path(__file__).with_suffix(".txt").read_text().splitlines())
    return {module: Counts(operators, *map(int, counts)) for module, operators, *counts in lines}


def cases_of(module, spelled_out=False):
    """Many cases have a twin, in which the operator is spelled out by others."""
    return [case for case in _all_cases_of(module) if ("_expanded" in case.name) == spelled_out]


@functools.cache
def _all_cases_of(module):
    before = len(definitions._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{definitions.__name__}.{module}")
    return definitions._NodeTestCases[before:]


def counted(cases, path, device):
    """Count the outcomes. A refusal has to name an operator of the case, an input, an output or the opset."""
    ways, operators = [], set()
    for case in cases:
        found = list(outcomes(case, path, device))
        names = "|".join(node.op_type for node in case.model.graph.node)
        for refusal in (refusal for _, refusal in found if refusal is not None):
            assert re.search(rf"\b({names}|input|output|opset|NaN)\b", refusal), (case.name, refusal)
        ways.append(next((way for way, refusal in found if refusal is None), None))
        operators |= {case.model.graph.node[-1].op_type} if ways[-1] else set()
    return Counts(",".join(sorted(operators)), *map(ways.count, (AS_IT_IS, AS_A_SAMPLE, None)))


def outcomes(case, path, device):
    """Yield each way of trying the case, with its refusal, or None if it passed. A wrong result raises."""
    inputs, expected = ([_array(x) for x in arrays] for arrays in case.data_sets[0])
    if not inputs or not all(isinstance(x, np.ndarray) for x in (*inputs, *expected)):
        onnx.save(case.model, path)
        yield AS_IT_IS, _refusal(path)
        return
    for way in (AS_IT_IS, AS_A_SAMPLE):
        alike = [place for place, x in enumerate(inputs) if _is_like(x, inputs[0], way)]
        for data in dict.fromkeys([(0,), tuple(alike)]):
            onnx.save(_arranged(case.model, inputs, data, way), path)
            batches = [inputs[place] for place in data]
            if way == AS_A_SAMPLE:  # Another sample goes first, and has to change nothing.
                batches = [np.stack([np.flip(x), x]) for x in batches]
            batches = [x.astype(np.float32) if x.dtype.name == "bfloat16" else x for x in batches]
            try:
                net = veles_lite.import_model(path, tuple(batches))
            except BadFormatError as error:
                yield way, str(error).replace(str(path), "")
                continue
            found = net.run(*batches, device=device)
            for y, wanted in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
                has_own_axis = way == AS_A_SAMPLE or (len(y), y.ndim) == (1, wanted.ndim + 1)
                _compare(case, y[-1] if has_own_axis else y, wanted, way)
            yield way, None


def _refusal(path):
    try:
        veles_lite.import_model(path)
    except BadFormatError as error:
        return str(error).replace(str(path), "")
    raise AssertionError("What has no numbers to compare was imported.")


def _array(x):
    if isinstance(x, onnx.TensorProto):
        return numpy_helper.to_array(x)
    return np.asarray(x) if isinstance(x, np.generic) else x


def _is_like(x, first, way):
    if way == AS_A_SAMPLE:
        return x.dtype == first.dtype
    return x.dtype == first.dtype and x.ndim == first.ndim and x.shape[:1] == first.shape[:1]


def _arranged(source, inputs, data, way):
    model = onnx.ModelProto()
    model.CopyFrom(source)
    graph, opset = model.graph, 9
    for entry in (entry for entry in model.opset_import if not entry.domain):
        if all(_since(node, entry.version) == _since(node, 9) for node in graph.node):
            entry.version = max(entry.version, 9)  # A case has the oldest opset that will do.
        opset = entry.version
    for place, (value, x) in enumerate(zip(graph.input, inputs, strict=False)):
        if place not in data:
            graph.initializer.append(numpy_helper.from_array(x, value.name))
    if way == AS_A_SAMPLE:
        graph.initializer.append(numpy_helper.from_array(np.array([0]), "first axis"))
        axes, attributes = (["first axis"], {}) if opset >= 13 else ([], {"axes": [0]})
        for value in (graph.input[place] for place in data):
            outer = f"batch of {value.name}"
            graph.node.append(helper.make_node("Squeeze", [outer, *axes], [value.name], **attributes))
            value.name = outer
            value.type.tensor_type.shape.dim.insert(0, onnx.TensorShapeProto.Dimension(dim_value=1))
        for value in graph.output:
            outer = f"batch of {value.name}"
            graph.node.append(helper.make_node("Unsqueeze", [value.name, *axes], [outer], **attributes))
            value.name = outer
            value.type.tensor_type.ClearField("shape")
    return model


def _since(node, opset):
    return onnx.defs.has(node.op_type, opset) and onnx.defs.get_schema(node.op_type, opset).since_version


def _compare(case, found, expected, way):
    """Compare with the case's own tolerance, plus a millionth of the largest value for results near 0."""
    rounding = {"float16": 2.0**-10, "bfloat16": 2.0**-7}.get(expected.dtype.name, 0)
    expected, message = expected.astype(np.float64), f"{case.name} {way}"
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    assert found.shape == expected.shape, message
    tolerance = case.atol + max(1e-6, rounding) * scale
    np.testing.assert_allclose(found, expected, max(case.rtol, rounding), tolerance, err_msg=message)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        for module in modules():
            if (counts := counted(cases_of(module), Path(folder, "case.onnx"), "numpy")).passed:
                print(module, *counts, flush=True)
