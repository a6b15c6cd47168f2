"""The Open Inference Protocol, with Triton's own client."""

import contextlib
import gzip
import json

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.server import INFER, binary, serving
from tests.support import assert_close
from veles_lite import __version__, import_model, load_model, save_model


def client_of(server):
    return contextlib.closing(triton.InferenceServerClient(f"127.0.0.1:{server.port}"))


def infer(client, samples, is_binary=True, model="model", **options):
    metadata = client.get_model_metadata(model)
    model_input, output = metadata["inputs"][0]["name"], metadata["outputs"][0]["name"]
    tensor = triton.InferInput(model_input, list(samples.shape), np_to_triton_dtype(samples.dtype))
    tensor.set_data_from_numpy(samples, is_binary)
    options.setdefault("outputs", [triton.InferRequestedOutput(output, is_binary)])
    result = client.infer(model, [tensor], request_id="mine", **options)
    assert result.get_response()["id"] == "mine" and ("data" in result.get_output(output)) != is_binary
    answers = result.as_numpy(output)
    assert metadata["outputs"][0]["shape"][1:] == list(answers.shape[1:])
    assert metadata["outputs"][0]["datatype"] == np_to_triton_dtype(answers.dtype)
    return answers


def test_health_and_metadata(served):
    with client_of(served("images")[0]) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model") and client.is_model_ready("model", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("model", "2")
        server = client.get_server_metadata()
        assert server["version"] == __version__ and "binary_tensor_data" in server["extensions"]
        (model_input,) = client.get_model_metadata("model")["inputs"]
        assert model_input == {"name": "samples", "datatype": "UINT8", "shape": [-1, 8, 8, 3]}
        with pytest.raises(InferenceServerException, match="no model 'other'"):
            client.get_model_metadata("other")


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("kind", ["images", "masks", "table"])
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
def test_it_gives_the_numbers_of_predict(served, rng, kind, is_binary, dtype):
    server, model = served(kind)
    samples = rng.integers(0, 256, (37, *model.sample_shape)).astype(dtype)
    with client_of(server) as client:
        assert_close(infer(client, samples, is_binary), model.predict(samples), 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"outputs": None},
        {"model_version": "1"},
        {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"},
        {"request_compression_algorithm": "deflate"},
    ],
)
def test_the_clients_options(served, pixels, options):
    server, model = served("images")
    with client_of(server) as client:
        assert_close(infer(client, pixels, **options), model.predict(pixels), 1e-5)


def test_long_json_gives_the_same(trained, rng):
    model = load_model(trained("masks"), device="numpy")
    samples = rng.integers(0, 256, (400, *model.sample_shape), np.uint8)
    with serving(trained("masks"), "-a", "numpy") as server, client_of(server) as client:
        for each in (samples, samples.astype(np.float32)):
            assert_close(infer(client, each, is_binary=False), model.predict(samples), 1e-5)


def test_an_imported_net_keeps_its_layout_on_opencl(tmp_path, rng):
    module, samples = torch.nn.Conv2d(3, 4, 3), rng.standard_normal((7, 3, 6, 5), np.float32)
    save_model(import_model(module, samples), path := tmp_path / "net.onnx")
    with (
        serving(path, "-a", "ocl", "--name", "my-net", "--batch-size", 4) as server,
        client_of(server) as client,
    ):
        assert client.get_model_metadata("my-net")["inputs"][0]["shape"] == [-1, 3, 6, 5]
        for is_binary in (False, True):
            answers = infer(client, samples, is_binary, "my-net")
            assert_close(answers, module(torch.from_numpy(samples)).detach().numpy())
            assert_close(answers, load_model(path, device="numpy").predict(samples))


def request_with(**changes):
    return {"inputs": [{"name": "samples", "datatype": "FP32", "shape": [1, 3], "data": [1, 0, 1]} | changes]}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("{", 400, "not valid JSON"),
        ("[" * 100_000, 400, "not valid JSON"),
        ([], 400, "a list under 'inputs'"),
        ({"inputs": []}, 400, "one input"),
        (request_with(name="x"), 400, "named 'samples', not 'x'"),
        (request_with(datatype="BYTES", data=["data.csv"] * 3), 400, "datatype 'BYTES'"),
        (request_with(data=["data.csv"] * 3), 400, "must be numbers"),
        (request_with(data=[1, [2], 3]), 400, "must be numbers"),
        (request_with(data=[1, 2]), 400, "takes 3 values"),
        (request_with(data=[1, 2], shape=[1, 2]), 400, "a sample has (3,)"),
        (request_with(shape=[-1, 3]), 400, "positive"),
        (request_with(shape=[2**30, 2**30]), 400, "values"),
        (request_with(data=[1, float("nan"), 0]), 400, "NaN is no finite number"),
        (request_with(data=[1, None, 0]), 400, "finite"),
        (request_with(data=[1, 1e300, 0]), 400, "finite"),
        (request_with(data=[3e38, 3e38, -3e38]), 400, "overflows on sample 0"),
        (request_with(parameters={"binary_data_size": 12}), 400, "0 bytes follow"),
        (request_with() | {"outputs": [{"name": "y"}]}, 400, "named 'outputs'"),
        (
            request_with() | {"outputs": [{"name": "outputs", "parameters": {"classification": 2}}]},
            400,
            "lacks",
        ),
        (request_with(shape=[101, 3], data=[0] * 303), 413, "limit of 100"),
        (" " * 2**21, 413, "limit of 1,048,576 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_told_why(served, body, status, words):
    reply = served("table")[0].ask(INFER, body)
    assert reply.status == status and words in reply.json["error"]


def test_bad_bytes_are_told_why(served):
    server, (body, headers) = served("table")[0], binary("samples", np.ones((2, 3), np.float32))
    packed = {"Content-Encoding": "gzip"}
    for request, status, words in [
        ((body[:-4], headers), 400, "20 bytes follow"),
        ((body.replace(b"FP32", b"FP64"), headers), 400, "takes 48 bytes"),
        ((body, dict.fromkeys(headers, "9999")), 400, "the body has"),
        ((body, dict.fromkeys(headers, "-1")), 400, "'-1'"),
        ((body, headers | packed), 400, "cannot be unpacked"),
        ((gzip.compress(body)[:-9], headers | packed), 400, "cut short"),
        ((gzip.compress(bytes(2**26)), packed), 413, "unpacked"),
        ((iter([bytes(2**19)] * 3),), 413, "limit"),
    ]:
        reply = server.ask(INFER, *request)
        assert reply.status == status and words in reply.json["error"]


KEYS = st.sampled_from(
    ["inputs", "outputs", "parameters", "id", "name", "shape", "data", "datatype", "input", "rows"]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(max_examples=200)
@given(KEYS, ANY_JSON)
def test_no_json_causes_an_internal_error(served, key, value):
    server = served("table")[0]
    for body in (value, request_with() | {key: value}, request_with(**{key: value})):
        assert server.ask(INFER, json.dumps(body)).status in (200, 400)
    for body in (value, {key: value}, {"size": value, "<b>town</b>": value}):
        assert server.ask("/predict", json.dumps(body)).status in (200, 400)
