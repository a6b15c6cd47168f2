"""A server in a process of its own, and a plain client for it."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

INFER = "/v2/models/model/infer"


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: Any

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def tensor(self) -> np.ndarray:
        """The float32 output of the binary extension."""
        return np.frombuffer(self.body[int(self.headers["Inference-Header-Content-Length"]) :], np.float32)


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    log: Path

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def ask(self, path: str, body: Any = None, headers: Any = None) -> Reply:
        with contextlib.closing(self.connect()) as connection:
            return ask(connection, path, body, headers)


def ask(connection: http.client.HTTPConnection, path: str, body: Any = None, headers: Any = None) -> Reply:
    body = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    response = connection.getresponse()
    return Reply(response.status, response.read(), response.headers)


def binary(name: str, samples: np.ndarray) -> tuple[bytes, dict[str, str]]:
    """Return the body and headers that carry float32 `samples`."""
    tensor = {"name": name, "datatype": "FP32", "shape": samples.shape}
    tensor["parameters"] = {"binary_data_size": samples.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return head + samples.tobytes(), {"Inference-Header-Content-Length": str(len(head))}


def form(files: dict[str, bytes]) -> tuple[bytes, dict[str, str]]:
    """Return the body and headers that ``curl -F`` sends."""
    head = '--cut-here\r\nContent-Disposition: form-data; name="file"; filename="{}"\r\n\r\n'
    body = b"".join(head.format(name).encode() + content + b"\r\n" for name, content in files.items())
    return body + b"--cut-here--\r\n", {"Content-Type": "multipart/form-data; boundary=cut-here"}


@contextlib.contextmanager
def running(module: str, *words: Any, **environment: str) -> Iterator[Server]:
    """Start a server, and yield it once it has said at which port it is ready."""
    command = [sys.executable, "-m", module, *map(str, words)]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        process = subprocess.Popen(command, stderr=file, env=os.environ | environment)
        try:
            while not (found := re.search(r"Ready at http://\S+:(\d+)/", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"The server has ended: {log.read_text()}")
                time.sleep(0.02)
            yield Server(process, int(found[1]), log)
        finally:
            process.kill()
            process.wait()


def serving(model: Any, *words: Any, **environment: str) -> contextlib.AbstractContextManager[Server]:
    return running("veles_lite", "serve", model, "--port", 0, *words, **environment)
