"""``python -m benchmarks.soak``: many mixed requests, a tenth of them bad, and the server's memory."""

import argparse
import contextlib
import io
import struct
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import veles_lite
from benchmarks.server import INFER, Server, ask, binary, form, serving
from veles_lite.backends import NumpyDevice
from veles_lite.prediction import Model
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.standard_workflow import StandardWorkflow

_SHAPE = (16, 16, 3)
_CLIENTS = 16
_GOOD = ("binary", "json", "list", "jpeg")
#: Each kind of bad request, with the words that its refusal must hold.
_BAD = {
    "shape": "has the shape",
    "nan": "holds nan",
    "cut": "truncated",
    "absurd": "claims more",
    "hang-up": "",
}


def save_model(path: Path) -> None:
    """Save a net whose outputs differ widely, so that an answer to another request would be noticed."""
    rng = np.random.default_rng(0)
    arrays = {"x_train": rng.integers(0, 256, (32, *_SHAPE), np.uint8), "y_train": rng.normal(size=(32, 6))}
    layers = [
        {"type": "conv_relu", "->": {"n_kernels": 16, "kx": 3, "ky": 3}},
        {"type": "all2all", "->": {"output_sample_shape": 6}, "<-": {"learning_rate": 0}},
    ]
    workflow = StandardWorkflow(
        layers=layers, loss_function="mse", loader_name="arrays", loader_config={"arrays": arrays}
    )
    workflow.initialize(device=NumpyDevice())
    veles_lite.save_model(workflow, path)


def crowd(server: Server, model: Model, numbers: range) -> Counter[str]:
    """Return how many requests of each kind got the right reply. Raise if any does not."""

    def client(first: int) -> list[str]:
        with contextlib.closing(server.connect()) as connection:
            return [_request(connection, model, number) for number in numbers[first::_CLIENTS]]

    with ThreadPoolExecutor(_CLIENTS) as pool:
        return Counter(kind for kinds in pool.map(client, range(_CLIENTS)) for kind in kinds)


def _request(connection, model: Model, number: int) -> str:
    rng = np.random.default_rng(number)
    samples = rng.integers(0, 256, (rng.integers(1, 4), *_SHAPE)).astype(np.float32)
    Image.fromarray(rng.integers(0, 256, (40, 60, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
    if number % 10 == 0:
        kind = list(_BAD)[number // 10 % len(_BAD)]
        _bad_request(connection, kind, samples, file.getvalue())
        return kind
    if (kind := rng.choice(_GOOD)) == "binary":
        reply = ask(connection, INFER, *binary("samples", samples))
    elif kind == "json":
        tensor = {"name": "samples", "datatype": "FP32", "shape": samples.shape, "data": samples.tolist()}
        reply = ask(connection, INFER, {"inputs": [tensor]})
    elif kind == "list":
        reply = ask(connection, "/predict", {"input": samples.tolist(), "codec": "list"})
    else:
        reply, samples = ask(connection, "/predict", *form({"a.jpg": file.getvalue()})), Image.open(file)
    assert reply.status == 200, reply
    answer = {
        "binary": lambda: reply.tensor,
        "json": lambda: reply.json["outputs"][0]["data"],
        "list": lambda: reply.json["result"],
        "jpeg": lambda: reply.json["predictions"][0]["output"],
    }[kind]()
    np.testing.assert_allclose(np.ravel(answer), model.predict(samples).ravel(), atol=1e-4)
    return str(kind)


def _bad_request(connection, kind: str, samples: np.ndarray, jpeg: bytes) -> None:
    if kind == "hang-up":  # The client hangs up within the body, or before the answer.
        body, headers = binary("samples", samples)
        sent = body if len(samples) == 1 else body[:1000]
        connection.request("POST", INFER, sent, headers | {"Content-Length": str(len(body))})
        return connection.close()
    size = jpeg.index(b"\xff\xc0") + 5
    samples[0, 0, 0, 0] = np.nan if kind == "nan" else 0
    request = {
        "shape": (INFER, *binary("samples", samples[:, 1:])),
        "nan": (INFER, *binary("samples", samples)),
        "cut": ("/predict", *form({"a.jpg": jpeg[: len(jpeg) // 2]})),
        "absurd": (
            "/predict",
            *form({"a.jpg": jpeg[:size] + struct.pack(">HH", 65000, 65000) + jpeg[size + 4 :]}),
        ),
    }[kind]
    reply = ask(connection, *request)
    assert reply.status == 400 and _BAD[kind] in reply.json["error"], reply


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    count, kinds = parser.parse_args().requests, Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        save_model(path := Path(folder, "net.safetensors"))
        model = veles_lite.load_model(path, device="numpy", batch_size=3)
        with serving(path) as server:
            for start in range(0, count, step := ceil_div(count, 10)):
                kinds += crowd(server, model, range(start, min(start + step, count)))
                memory = psutil.Process(server.process.pid).memory_info().rss
                print(f"After {kinds.total():>7,} requests: {memory / 2**20:.1f} MiB", flush=True)
            print(f"All as they should be: {dict(kinds)}\nThe server said:\n{server.log.read_text()}")


if __name__ == "__main__":
    main()
