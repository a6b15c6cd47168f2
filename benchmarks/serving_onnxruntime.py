"""The peer of ``benchmarks.serving``: an .onnx file behind plain Starlette routes, raw bytes in and out."""

import asyncio
import socket
import sys

import numpy as np
import onnxruntime
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route


def route(path: str, threads: int, in_the_loop: bool) -> Route:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(sys.argv[1], options)
    (taken,) = session.get_inputs()

    async def answer(request: Request) -> Response:
        feed = {taken.name: np.frombuffer(await request.body(), np.float32).reshape(taken.shape)}
        outputs = session.run(None, feed) if in_the_loop else await asyncio.to_thread(session.run, None, feed)
        return Response(outputs[0].tobytes())

    return Route(path, answer, methods=["POST"])


cores = int(sys.argv[2])
routes = [route("/in-turn", cores, True), route("/threads", cores, False), route("/core-each", 1, False)]
listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(f"Ready at http://127.0.0.1:{listener.getsockname()[1]}/", file=sys.stderr, flush=True)
uvicorn.Server(uvicorn.Config(Starlette(routes=routes), log_config=None, access_log=False)).run([listener])
