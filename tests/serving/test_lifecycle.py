"""How the server starts and stops, checks tokens, and batches many requests at once."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks import soak
from benchmarks.server import INFER, Server, serving
from tests.snapshots.conftest import WIRED, images, write_workflow
from tests.support import assert_close
from veles_lite import load_model
from veles_lite.cli import main
from veles_lite.serving import batches as _batches

ROW = {"size": 1, "<b>town</b>": "Köln"}

#: A workflow file that makes the net wait for as long as the file "hold" exists, and fail if "fail" does.
HELD = """
import time
from pathlib import Path
from veles_lite.znicz.all2all import All2All

plain, here = All2All.numpy_run, Path(__file__).parent

def held(self):
    while (here / "hold").exists():
        (here / "reached").touch()
        time.sleep(0.01)
    assert not (here / "fail").exists()
    plain(self)

All2All.numpy_run = held

def run(load, main): ...
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


@pytest.fixture
def held(trained, tmp_path):
    (tmp_path / "held.py").write_text(HELD)
    return trained("table"), "-a", "numpy", "--workflow", tmp_path / "held.py"


def open_request(server, body=ROW):
    """Send a request, and return its connection. The "100 Continue" shows that the request is open."""
    connection, body = server.connect(), json.dumps(body).encode()
    connection.request("POST", "/predict", headers={"Content-Length": len(body), "Expect": "100-continue"})
    assert b"100 Continue" in connection.sock.recv(1000)
    connection.send(body)
    return connection


def test_it_is_live_but_not_ready_until_the_net_has_run(held, tmp_path):
    (tmp_path / "hold").touch()
    with subprocess.Popen([sys.executable, "-m", "veles_lite", "serve", *held, "--port", "0"]) as process:
        try:
            wait_until((tmp_path / "reached").exists)
            (listening,) = psutil.Process(process.pid).net_connections()
            assert listening.laddr.ip == "127.0.0.1"
            server = Server(process, listening.laddr.port, None)
            assert server.ask("/v2/health/live").status == 200
            assert server.ask("/v2/health/ready").status == server.ask("/predict", ROW).status == 503
            (tmp_path / "hold").unlink()
            wait_until(lambda: server.ask("/v2/health/ready").status == 200)
        finally:
            process.kill()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_full_queue_refuses_and_a_signal_finishes_it(held, tmp_path, stop):
    with serving(*held, "--max-queue", 6) as server:
        expected = server.ask("/predict", ROW).json["predictions"][0]["output"]
        (tmp_path / "hold").touch()
        waiting = [open_request(server) for _ in range(6)]
        refusal = server.ask("/predict", ROW)
        assert (
            refusal.status == 503
            and "queue is full" in refusal.json["error"]
            and refusal.headers["Retry-After"]
        )
        server.process.send_signal(stop)
        wait_until(
            lambda: all(
                each.status != "LISTEN" for each in psutil.Process(server.process.pid).net_connections()
            )
        )
        (tmp_path / "hold").unlink()
        for connection in waiting:
            assert_close(json.load(connection.getresponse())["predictions"][0]["output"], expected, 1e-5)
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()


def test_it_outlives_a_fault_of_the_net(held, tmp_path):
    with serving(*held) as server:
        (tmp_path / "fail").touch()
        assert server.ask("/predict", [ROW] * 40).status == 500
        (tmp_path / "fail").unlink()
        assert server.ask("/predict", ROW).status == 200


def test_an_ensemble_of_nets_that_need_their_workflow_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    write_workflow("wired.py", WIRED)
    np.savez("data.npz", **images())
    assert main(["wired.py", "-a", "numpy", "--ensemble", "2", "--out", "run"]) == 0
    model, samples = load_model("run", device="numpy", workflow="wired.py"), images()["x_train"][:21]
    with serving("run", "-a", "numpy", "--workflow", "wired.py") as server:
        assert_close(
            server.ask("/predict", {"input": samples.tolist()}).json["result"], model.predict(samples), 1e-5
        )


def test_a_token_guards_all_but_health_and_the_page(trained):
    with serving(trained("table"), "-a", "numpy", VELES_LITE_TOKEN="sesame") as server:
        assert [server.ask(path).status for path in ("/", "/v2/health/live", "/v2/health/ready")] == [200] * 3
        for path, body in [
            ("/v2", None),
            ("/v2/models/model", None),
            ("/predict", None),
            ("/predict", ROW),
            (INFER, {}),
        ]:
            for wrong in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer ö"):
                assert server.ask(path, body, {"Authorization": wrong}).status == 401
            assert server.ask(path, body, {"Authorization": "Bearer sesame"}).status == (
                400 if path == INFER else 200
            )


@pytest.mark.parametrize(
    ("host", "token", "warns"), [("0.0.0.0", "", True), ("0.0.0.0", "x", False), ("localhost", "", False)]
)
def test_listening_on_the_network_without_a_token_gives_a_warning(trained, host, token, warns):
    with serving(trained("table"), "-a", "numpy", "--host", host, VELES_LITE_TOKEN=token) as server:
        assert ("warning: " in server.log.read_text()) == warns


def test_mistakes_at_the_start(trained, capsys, monkeypatch):
    def refusal(*words):
        assert main(["serve", *map(str, words)]) == 2
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in refusal(trained("table"), "--port", taken.getsockname()[1])
    assert "Cannot listen" in refusal(trained("table"), "--port", 70000)
    assert "nothing.safetensors" in refusal("nothing.safetensors", "--port", 0)
    assert "--name" in refusal(trained("table"), "--name", "a/b")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "[serve]" in refusal(trained("table"))


def test_concurrent_requests_get_their_own_answers_and_build_no_kernel(tmp_path):
    soak.save_model(path := tmp_path / "net.safetensors")
    (cache := tmp_path / "kernels").mkdir()
    # A compiling process could still be at work on a kernel that is never launched.
    settings = {"POCL_CACHE_DIR": str(cache), "VELES_LITE_COMPILE_PROCESSES": "0"}
    with serving(path, "-a", "ocl", "--batch-size", 4, **settings) as server:
        built = set(cache.rglob("*"))
        kinds = soak.crowd(server, load_model(path, device="numpy", batch_size=3), range(1000))
        assert kinds.total() == 1000 and kinds["hang-up"] == 20 and len(kinds) == 9
        assert built and set(cache.rglob("*")) == built
        assert server.log.read_text().splitlines()[-1].startswith("Ready")


@contextlib.contextmanager
def working(batches):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(batches.work)
        try:
            yield
        finally:
            batches.close()


def test_waiting_samples_are_batched_in_the_size_with_the_best_throughput(monkeypatch):
    passes = []

    class Doubling:
        def answer(self, samples, name_of, batch_size):
            passes.append((batch_size, len(samples)))
            return 2 * samples

    batches = _batches.Batches(Doubling(), {size: 1 + size for size in (1, 4, 16)})
    requests = [np.full((count, width), count) for count, width in [(3, 1), (1, 1), (17, 1), (15, 2)]]
    futures = list(map(batches.submit, requests))
    with working(batches):
        for samples, future in zip(requests, futures, strict=True):
            assert np.array_equal(future.result(60), 2 * samples)
        batches.submit(requests[1]).result(60)
    assert passes == [(16, 16), (4, 4), (1, 1), (16, 15), (1, 1)]


def test_no_samples_are_refused_instead_of_waited_for():
    with pytest.raises(ValueError, match="no samples"):
        _batches.Batches(None, {1: 1.0}).submit([])
