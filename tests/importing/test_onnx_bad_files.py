"""Damaged and absurd ONNX files get a clear error, even in a process with little memory and time."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.importing.onnx_text import function, model_of, saved

VECTORS = "(float[N, 4] x) => (float[N, 4] y)"
IMAGES = "(float[N, 1, 4, 4] x) => (float[N, 1, H, W] y)"
HUGE = 10**6
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
CHILD = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]),) * 2)
from veles_lite import import_model
from veles_lite.error import BadFormatError
for path in json.load(sys.stdin):
    try:
        import_model(path)
        print(json.dumps("imported"))
    except BadFormatError as error:
        print(json.dumps(str(error).replace(path, "")))
    except Exception as error:
        print(json.dumps(f"crashed with {error!r}"))
"""


def outcomes(paths, seconds=60):
    done = subprocess.run(
        [sys.executable, "-c", CHILD, str(seconds)],
        input=json.dumps(list(map(str, paths))),
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (done.stderr, paths[len(done.stdout.splitlines())])
    return list(map(json.loads, done.stdout.splitlines()))


def sound_model():
    text = """(float[N, 2, 4, 4] x) => (float[N, 3] y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)  b = own.Leak<slope = 0.1>(a)
        c = MaxPool<kernel_shape = [2, 1]>(b)  n = Shape<end = 1>(c)  rest = Constant<value = int64[1] {-1}>()
        shape = Concat<axis = 0>(n, rest)  d = Reshape(c, shape)
        e = Gemm<transB = 1>(d, v)  y = Softmax(e) }"""
    leak = function("Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }")
    return model_of(text + leak, w=(1, 2, 3, 3), v=(3, 2))


def written(data):
    return lambda folder: (folder / "model.onnx").write_bytes(data)


def graph(text, ends=VECTORS, **tensors):
    return lambda folder: saved(folder, model_of(ends + text, **tensors))


def with_weights(change):
    def write(folder):
        model = model_of(VECTORS + "{ y = MatMul(x, w) }", w=(4, 4))
        change(model.graph.initializer[0], folder)
        (folder / "model.onnx").write_bytes(model.SerializeToString())

    return write


def external(location, data=bytes(64), **entries):
    """`data` lies in the model's folder, in the one above it, and behind two links to that."""

    def change(tensor, folder):
        for place in (folder, folder.parent):
            (place / "data").write_bytes(data)
        (folder / "link").symlink_to("../data")
        (folder / "above").symlink_to("..")
        (folder / "loop").symlink_to("loop")
        tensor.ClearField("raw_data")
        tensor.data_location = tensor.EXTERNAL
        for key, value in ({"location": location.format(folder.parent)} | entries).items():
            tensor.external_data.add(key=key, value=str(value))

    return with_weights(change)


def doubling(depth):
    calls = (f"F{n} (a) => (c) {{ b = own.F{n + 1}(a)  c = own.F{n + 1}(b) }}" for n in range(depth))
    return "".join(map(function, [*calls, f"F{depth} (a) => (b) {{ b = Relu(a) }}"]))


def many_constants(count):
    nodes = "".join(f"c{n} = ConstantOfShape(shape)  " for n in range(count))
    return f"{{ {nodes} all = Sum({', '.join(f'c{n}' for n in range(count))})  y = Add(x, all) }}"


OUTSIDE = "leads out of the model's folder"
BAD = {
    "missing": (lambda folder: None, "there is no such file"),
    "a folder": (lambda folder: (folder / "model.onnx").mkdir(), "it is not a file"),
    "empty": (written(b""), "not an ONNX file"),
    "a page": (written(b"<!DOCTYPE html><title>404</title>"), "not an ONNX file"),
    "noise": (written(np.random.default_rng(0).bytes(10_000)), "not an ONNX file"),
    "a pointer": (written(POINTER), "git lfs pull"),
    "a cycle": (graph("{ a = Add(x, y)  y = Relu(a) }"), "a cycle through"),
    "its own input": (graph("{ y = Add(x, y) }"), "a cycle through 'Add'"),
    "undefined": (graph("{ y = Add(x, nowhere) }"), "'nowhere', which nothing defines"),
    "an undefined output": (graph("{ z = Relu(x) }"), "'y', which nothing defines"),
    "defined twice": (graph("{ y = Relu(x)  y = Exp(x) }"), "defines the value 'y' twice"),
    "a lacking input": (graph('{ y = Add("", x) }'), "Add without its input 'A'"),
    "a lacking attribute": (graph("{ y = Cast(x) }"), "Cast without the attribute 'to'"),
    "text for a number": (graph('{ y = Elu<alpha = "1">(x) }'), "'alpha' is not of the type FLOAT"),
    "a tensor for a type": (graph("{ y = Cast<to = int64[2] {1, 10}>(x) }"), "'to' is not of the type INT"),
    "a step of 0": (graph("{ r = Range(a, b, z)  y = Gather(x, r) }", a=1, b=3, z=0), "Range"),
    "no parts": (graph("{ a = Split<num_outputs = 0>(w)  y = Add(x, a) }", w=(4,)), "Split"),
    "blocks of 0": (
        graph("{ a = SpaceToDepth<blocksize = 0>(w)  y = Add(x, a) }", w=(1, 1, 2, 2)),
        "SpaceTo",
    ),
    "a stride of 0": (graph("{ y = Conv<strides = [0, 0]>(x, w) }", IMAGES, w=(1, 1, 2, 2)), "Conv"),
    "a huge window": (
        graph(f"{{ y = MaxPool<kernel_shape = [{HUGE}, {HUGE}], pads = {[HUGE // 2] * 4}>(x) }}", IMAGES),
        "MaxPool",
    ),
    "huge pads": (graph(f"{{ y = Conv<pads = {[HUGE**2] * 4}>(x, w) }}", IMAGES, w=(1, 1, 2, 2)), "Conv"),
    "recursion": (graph("{ y = own.F(x) }" + function("F (a) => (b) { b = own.F(a) }")), "calls itself"),
    "2**30 nodes": (graph("{ y = own.F0(x) }" + doubling(30)), "over 50,000 nodes"),
    "a huge input": (
        graph("{ y = Relu(x) }", f"(float[N, {HUGE}, {HUGE}] x) => (float[] y)"),
        "from 1 to 268",
    ),
    "a huge batch": (graph("{ y = Relu(x) }", f"(float[{HUGE**2}, 4] x) => (float[] y)"), "a batch of 1,000"),
    "dims beyond the data": (with_weights(lambda w, _: w.dims.append(HUGE**2)), "'w' does not fit"),
    "dims a little beyond": (with_weights(lambda w, _: w.dims.append(2)), "'w' does not fit"),
    "negative dims": (with_weights(lambda w, _: w.dims.extend([-1, -1])), "'w' does not fit"),
    "no such type": (with_weights(lambda w, _: setattr(w, "data_type", 99)), "'w' does not fit"),
    "NaN": (graph("{ y = Mul(x, w) }", w=np.float32([1, 2, np.nan, 3])), "'w' holds NaN"),
    "a NaN bias": (graph("{ y = Gemm(x, w, b) }", w=(4, 1), b=np.float32([np.nan])), "a weight that is NaN"),
    "ConstantOfShape": (
        graph("{ c = ConstantOfShape(s)  y = Add(x, c) }", s=[HUGE] * 2),
        "OfShape to the shape",
    ),
    "many constants": (graph(many_constants(9), shape=[2**13] * 2), "numbers in all"),
    "Range": (graph("{ r = Range(a, b, a)  y = Gather(x, r) }", a=1, b=HUGE**2), "Range to the shape"),
    "an outer product": (
        graph("{ c = ConstantOfShape(s)  r = Transpose(c)  p = Mul(c, r)  y = Add(x, p) }", s=[HUGE, 1]),
        "Mul to the shape",
    ),
    "a huge mask": (
        graph("{ c = Expand(one, s)  m = Cast<to = 1>(c)  y = Add(x, m) }", one=[1], s=[2**16] * 2),
        "Expand to the shape",
    ),
    "an empty Reshape": (graph("{ y = Reshape(x, s) }", s=[HUGE**3, 0, HUGE**3]), "Reshape"),
    **{
        f"{operator} of {x}": (
            graph(f"{{ big = {operator}({x}, {inputs})  y = Add(big, x) }}", IMAGES, w=(1, 1, 1, 4), s=sizes),
            rf"{operator} .*(268,435,456|134,217,728)",
        )
        for x in "xw"
        for operator, inputs, sizes in [
            ("Expand", "s", [HUGE, HUGE, 1, 1] if x == "w" else [1, HUGE**2, 1, 1]),
            ("Tile", "s", [1, 1, HUGE, HUGE]),
            ("Pad", "s", [0, 0, 0, 0, 0, 0, HUGE**2, HUGE]),
            ("Resize", '"", s', np.float32([1, 1, 1e9, 1e9])),
        ]
    },
    "missing data": (external("gone"), "'gone', which is missing"),
    "a loop of links": (external("loop"), "'loop', which is missing"),
    "short data": (external("data", bytes(63)), "too short for 64 bytes"),
    "a far offset": (external("data", offset=HUGE**3), "too short"),
    "a negative offset": (external("data", offset=-1), "too short"),
    "a huge length": (external("data", bytes(100), length=HUGE**3), "does not fit"),
    "a length in words": (external("data", length="all"), "does not fit"),
    "a pointer for data": (external("data", POINTER), "git lfs pull"),
    "an absolute path": (external("{}/data"), OUTSIDE),
    "the folder above": (external("../data"), OUTSIDE),
    "the same in Windows": (external("..\\data"), OUTSIDE),
    "a link": (external("link"), OUTSIDE),
    "a linked folder": (external("above/data"), OUTSIDE),
    "sound data": (external("./data"), "^imported$"),
}


def test_each_fault_is_named(tmp_path):
    for place, (write, _) in enumerate(BAD.values()):
        (tmp_path / str(place)).mkdir()
        write(tmp_path / str(place))
    found = outcomes([tmp_path / str(place) / "model.onnx" for place in range(len(BAD))])
    unnamed = {name: text for name, text in zip(BAD, found, strict=True) if not re.search(BAD[name][1], text)}
    assert not unnamed and not [text for text in found if text.startswith("crashed")]


@pytest.mark.parametrize("changes", [50, pytest.param(5000, marks=pytest.mark.full)])
def test_a_file_that_is_cut_anywhere_is_refused_and_none_with_a_changed_byte_crashes(tmp_path, changes):
    data, rng = sound_model().SerializeToString(), np.random.default_rng(changes)
    assert onnx.load_model_from_string(data).functions  # They come last, so that every cut loses something.
    versions = [data, *(data[:length] for length in range(len(data)))]
    for place, byte in zip(rng.integers(len(data), size=changes), rng.bytes(changes), strict=True):
        versions.append(data[:place] + bytes([byte % 16 if place % 2 else byte]) + data[place + 1 :])
    for place, version in enumerate(versions):
        (tmp_path / f"{place}.onnx").write_bytes(version)
    whole, *found = outcomes(
        [tmp_path / f"{place}.onnx" for place in range(len(versions))], 60 + changes // 10
    )
    assert whole == "imported" and all("cannot be imported" in text for text in found[: len(data)])
    assert not {text for text in found if text.startswith("crashed")}
