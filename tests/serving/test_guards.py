"""Foreign hosts, the memory of all requests, and clients that keep the server waiting."""

import contextlib
import io
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from benchmarks.server import INFER, binary, form, serving
from veles_lite import save_model
from veles_lite.backends import NumpyDevice
from veles_lite.cli import main
from veles_lite.serving import requests as _requests
from veles_lite.serving.memory import Budget, Reservation
from veles_lite.serving.server import Hosts
from veles_lite.znicz.standard_workflow import StandardWorkflow

MEMORY_MB, SIDE, CLASSES = 128, 64, 21


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server of masks, whose answer to one sample takes a third of a megabyte."""
    masks = np.broadcast_to(np.arange(SIDE, dtype=np.uint8) % CLASSES, (4, SIDE, SIDE))
    folder = tmp_path_factory.mktemp("guarded")
    for name, images in (("masks", masks), ("images", np.stack([9 * masks] * 3, -1))):
        (folder / "data" / name).mkdir(parents=True)
        for number, pixels in enumerate(images):
            Image.fromarray(pixels).save(folder / "data" / name / f"{number}.png")
    workflow = StandardWorkflow(
        layers=[{"type": "dense"}], loss_function="pixels", loader_config={"data_path": folder / "data"}
    )
    workflow.initialize(device=NumpyDevice())
    save_model(workflow, path := folder / "net.safetensors")
    words = "--max-memory-mb", MEMORY_MB, "--client-timeout", 1, "--allow-host", "models.example.org"
    with serving(path, "-a", "numpy", "--batch-size", 4, *words) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def image(side):
    Image.new("RGB", (side, side), (200, 100, 100)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def test_every_route_refuses_a_foreign_host_or_origin(server):
    own = f"localhost:{server.port}"
    for path, body in (("/", None), ("/predict", None), ("/v2/health/live", None), ("/predict", image(8))):
        for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}):
            reply = server.ask(path, body, headers)
            assert reply.status == 403 and "--allow-host" in reply.json["error"]
        for headers in ({"Host": own, "Origin": f"http://{own}"}, {"Origin": "https://models.example.org"}):
            assert server.ask(path, body, headers).status == 200


@pytest.mark.parametrize(
    ("is_loopback", "allowed", "host", "origin", "is_answered"),
    [
        (True, [], "LocalHost:1", None, True),
        (True, [], "[::1]:1", "http://[::1]:1", True),
        (True, [], "127.0.0.2", None, True),
        (True, [], "localhost.other.example", None, False),
        (True, [], "127.0.0.1.other.example", None, False),
        (True, [], "other.example@localhost", None, False),
        (True, [], "0.0.0.0:1", None, False),
        (True, [], "", None, False),
        (True, [], "other.example:1", "http://other.example:1", False),
        (True, [], "localhost:1", "http://localhost:2", False),
        (True, [], "localhost:1", "null", False),
        (True, ["https://Proxy.example:8443/"], "proxy.example:8443", "https://proxy.example:8443", True),
        (False, [], "box.example", None, True),
        (False, [], "box.example", "http://other.example", False),
        (False, ["box.example"], "other.example", None, False),
        (False, ["box.example"], "192.0.2.1:1", None, True),
    ],
)
def test_which_hosts_and_origins_are_accepted(is_loopback, allowed, host, origin, is_answered):
    headers = Headers({"host": host} | ({} if origin is None else {"origin": origin}))
    assert (Hosts("127.0.0.1", is_loopback, allowed)._refusal(headers) is None) == is_answered


def megabytes(server, field):
    return int(Path(f"/proc/{server.process.pid}/status").read_text().split(f"{field}:")[1].split()[0]) >> 10


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="The peak is read from /proc.")
def test_requests_together_stay_within_the_memory(server):
    many = form({f"{number}.png": image(8) for number in range(200)})
    requests = [many] * 2 + [form({"large.png": image(1700)})] * 5
    before = megabytes(server, "VmRSS")
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(lambda request: server.ask("/predict", *request), requests))
    assert [len(reply.json["predictions"]) for reply in replies] == [200] * 2 + [1] * 5
    assert megabytes(server, "VmHWM") - before < 1.25 * MEMORY_MB


def test_what_can_never_fit_is_refused_with_its_cause(server):
    samples = np.zeros((150, SIDE, SIDE, 3), np.float32)
    for path, request, cause in (
        ("/predict", form({"huge.png": image(5000)}), "huge.png"),
        (INFER, binary("samples", samples), "150 samples"),
        ("/predict", [{"input": samples[:40].astype(int).tolist()}], "40 samples"),
        ("/predict", ["[" + "{}," * 1_000_000 + "{}]"], "The JSON"),
    ):
        reply = server.ask(path, *request)
        assert (
            reply.status == 413 and cause in reply.json["error"] and "--max-memory-mb" in reply.json["error"]
        )


def test_memory_is_waited_for_unless_all_wait_for_each_other():
    budget = Budget(100)
    first, second, third = Reservation(budget), Reservation(budget), Reservation(budget)
    first.hold(40, "")
    second.hold(40, "")
    with pytest.raises(HTTPException, match="503"):
        third.hold(30, "", may_wait=False)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(first.hold, 30, "")
        while first not in budget.waiting:
            time.sleep(0.001)
        with pytest.raises(HTTPException, match="503"):
            second.hold(30, "")
        second.close()
        waiting.result(30)
    assert budget.used == 70


@pytest.mark.parametrize("shape", [(), (7,), (3, 2), (2, 3, 4), (1, 9)])
def test_json_in_pieces_is_the_same_json(monkeypatch, rng, shape):
    monkeypatch.setattr(_requests, "_NUMBERS_PER_PIECE", 4)
    array = np.asarray(rng.normal(size=shape))
    assert b"".join(_requests.body_pieces(array)).decode() == json.dumps(array.tolist())


def received_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionError):
        while chunk := connection.recv(1 << 20):
            received += chunk
    return received


def test_clients_that_keep_it_waiting_are_closed(server):
    head = b"POST %b HTTP/1.1\r\nHost: localhost\r\n" % INFER.encode()
    body, headers = binary("samples", np.zeros((40, SIDE, SIDE, 3), np.float32))
    lengths = b"Content-Length: %d\r\n%b: %b\r\n\r\n" % (len(body), *map(str.encode, headers.popitem()))
    with contextlib.ExitStack() as stack:
        idle, slow_head, stalled, not_reading = (
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30)) for _ in range(4)
        )
        stalled.sendall(head + lengths + body[:100])
        not_reading.sendall(head + lengths + body)
        slow_head.sendall(head)
        with pytest.raises(ConnectionError):
            for _ in range(300):
                slow_head.sendall(b"X: y\r\n")
                time.sleep(0.1)
        assert received_until_closed(idle) == b"" and b" 408 " in received_until_closed(stalled)
        not_reading.recv(1, socket.MSG_PEEK)
        with pytest.raises(ConnectionError):  # Writing shows the end of a connection without reading from it.
            for _ in range(300):
                not_reading.sendall(b" ")
                time.sleep(0.1)
    assert server.ask("/predict", image(8)).status == 200


def test_mistakes_in_the_options(trained, capsys):
    for words, said in (
        (["--batch-size", "100000000"], "--batch-size"),
        (["--allow-host", "*"], "--allow-host"),
    ):
        assert main(["serve", str(trained("table")), "-a", "numpy", "--port", "0", *words]) == 2
        assert said in capsys.readouterr().err
