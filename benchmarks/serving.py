"""``veles-lite serve`` on loopback, against the same file in onnxruntime. A request is one image."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import peer
from benchmarks.nets import real_module
from benchmarks.server import INFER, Server, ask, binary, running, serving
from benchmarks.timing import Row
from veles_lite.backends import OpenCLDevice

#: The target for each number of clients.
_CLIENTS = {1: None, 32: 1.5}
_PEER_ROUTES = ("in-turn", "threads", "core-each")
_ROUNDS, _ROUND_SECONDS, _SETTLE_SECONDS = 7, 2.5, 0.3


def rows(device: OpenCLDevice, nets: list[str] | None, selector: str | None) -> Iterator[Row]:
    images = torch.randn(1, 3, 224, 224)
    for name in nets or ["resnet18"]:
        with contextlib.ExitStack() as stack:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "net.onnx")
            expected = peer.in_onnxruntime(real_module(name).eval(), images, path).step()[0]
            ours = stack.enter_context(serving(path, *(("-d", selector) if selector else ())))
            theirs = stack.enter_context(
                running("benchmarks.serving_onnxruntime", path, torch.get_num_threads())
            )
            sides = {"": (ours, INFER, *binary("images", images.numpy()))}
            peer.require_agreement(f"{name}, served", ours.ask(*sides[""][1:]).tensor, expected)
            for route in _PEER_ROUTES:
                sides[route] = theirs, f"/{route}", images.numpy().tobytes()
                answer = np.frombuffer(theirs.ask(*sides[route][1:]).body, np.float32)
                peer.require_agreement(f"{name}, {route}", answer, expected)
            for clients, target in _CLIENTS.items():
                yield _row(f"Serving {name}, {clients} at once", sides, clients, target)


def _row(title: str, sides: dict[str, Any], clients: int, target: float | None) -> Row:
    rounds = [{name: _load(clients, *side) for name, side in sides.items()} for _ in range(_ROUNDS)]
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in sides}
    best = min(_PEER_ROUTES, key=seconds.__getitem__)

    def figures(name: str) -> str:
        median, tail = 1e3 * np.percentile([wait for each in rounds for wait in each[name][1]], [50, 99])
        return f"{1 / seconds[name]:.0f} requests/s, median {median:.1f} ms, 99th percentile {tail:.1f} ms"

    ratios = [each[best][0] / each[""][0] for each in rounds]
    note = f"Ours: {figures('')}. The peer: {figures(best)}."
    return Row(title, seconds[""], best, seconds[best], ratios, target, note=note)


def _load(clients: int, server: Server, *request: Any) -> tuple[float, list[float]]:
    """Return the seconds per answer, and each request's wait. A client asks again once it is answered."""

    def client(_: int) -> list[float]:
        waits = []
        with contextlib.closing(server.connect()) as connection:
            while (sent := time.perf_counter()) < started + _ROUND_SECONDS:
                if (reply := ask(connection, *request)).status != 200:
                    raise SystemExit(f"A request was refused: {reply.body!r}")
                waits.append(time.perf_counter() - sent)
        return waits

    time.sleep(_SETTLE_SECONDS)
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        waits = [wait for each in pool.map(client, range(clients)) for wait in each]
    return (time.perf_counter() - started) / len(waits), waits
