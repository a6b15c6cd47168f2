"""The server's routes, with the checks of tokens and limits that guard them."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.serving import inference, predict_route
from veles_lite.serving.batches import Batches
from veles_lite.serving.memory import RETRY_SOON_HEADERS, Budget, Reservation
from veles_lite.serving.requests import Exchange, Limits, Reply, json_response
from veles_lite.support.text import quoted

#: A whole body must arrive within this many times the client timeout.
_TIMEOUTS_FOR_A_BODY = 6
_BYTES_PER_WRITE = 1 << 18
#: These errors are the client's mistakes, and get a reply with their message. Any other gives the status 500.
_CLIENT_ERRORS = (HTTPException, BadFormatError, ConfigError, LoaderError)
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:; "
    "connect-src 'self'"
)
#: A route's function from a request and its body to the reply.
Handler = Callable[[Exchange, bytes], Reply]


class Service:
    """The web application. It answers health checks at once, and predicts once it has its `batches`."""

    def __init__(self, name: str, limits: Limits, token: str | None) -> None:
        self.batches: Batches | None = None
        self._name, self.limits, self._token = name, limits, token
        self._open_requests, self._budget = 0, Budget(limits.memory_bytes)
        # Each open request needs its own thread, because it may block until another one frees memory.
        self._threads = ThreadPoolExecutor(limits.requests, "request")
        self._html = resources.files(__package__).joinpath("page.html").read_bytes()

    def app(self) -> Starlette:
        """Return the ASGI application."""
        routes = [
            Route("/", self._page),
            Route("/predict", self._description),
            Route("/predict", _Endpoint(self, predict_route.answer), methods=["POST"]),
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
        ]
        for model in ("/v2/models/{name}", f"/v2/models/{{name}}/versions/{inference.VERSION}"):
            routes += [
                Route(model, self._model_metadata),
                Route(f"{model}/ready", self._ready),
                Route(f"{model}/infer", _Endpoint(self, inference.answer), methods=["POST"]),
            ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _handle_http_error})

    async def _page(self, request: Request) -> Response:
        return HTMLResponse(self._html, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})

    async def _live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def _ready(self, request: Request) -> Response:
        self._batches_for(request)
        return json_response({**request.path_params, "ready": True})

    async def _server_metadata(self, request: Request) -> Response:
        self._authorize(request)
        return json_response(inference.SERVER)

    async def _model_metadata(self, request: Request) -> Response:
        self._authorize(request)
        return json_response(inference.metadata(self._batches_for(request).model, self._name))

    async def _description(self, request: Request) -> Response:
        self._authorize(request)
        model = self._batches_for(request).model
        return json_response(inference.metadata(model, self._name) | predict_route.description(model))

    async def answer(self, handle: Handler, request: Request, send: Send) -> None:
        """Answer a request for predictions. It counts as open, and keeps its memory, until it is answered."""
        self._authorize(request)
        batches, max_requests = self._batches_for(request), self.limits.requests
        if self._open_requests >= max_requests:
            raise HTTPException(
                503, f"The queue is full, with {max_requests:,} requests. Try again.", RETRY_SOON_HEADERS
            )
        self._open_requests += 1
        try:
            with contextlib.closing(Reservation(self._budget)) as memory:
                exchange = Exchange(request, batches, self.limits, memory)
                body = b"".join([chunk async for chunk in self._read_body(request, memory)])
                work = self._threads.submit(_build_reply, handle, exchange, body)
                await _send(*await asyncio.wrap_future(work), send)
        finally:
            self._open_requests -= 1

    def _authorize(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if self._token and not (
            scheme.lower() == b"bearer" and secrets.compare_digest(given, self._token.encode())
        ):
            advice = "The token is missing or wrong. Send it as 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def _batches_for(self, request: Request) -> Batches:
        """Return the queue of the model that `request` names, or refuse the request."""
        if (name := request.path_params.get("name", self._name)) != self._name:
            raise HTTPException(404, f"There is no model {quoted(name)}. This one is {self._name!r}.")
        if self.batches is None:
            raise HTTPException(503, "The model is still being loaded.", RETRY_SOON_HEADERS)
        return self.batches

    async def _read_body(self, request: Request, memory: Reservation) -> AsyncIterator[bytes]:
        """Yield the chunks of a request's body, within the limits on its size and time."""
        self.limits.check_bytes(int(request.headers.get("content-length", 0)))
        clock, timeout, size = asyncio.get_running_loop().time, self.limits.timeout, 0
        deadline, stream = clock() + _TIMEOUTS_FOR_A_BODY * timeout, request.stream()
        try:
            while True:
                async with asyncio.timeout_at(min(deadline, clock() + timeout)):
                    if not (chunk := await anext(stream, b"")):
                        return
                self.limits.check_bytes(size := size + len(chunk))
                # Each byte is held twice: chunks are joined, and a form's files are copied out again.
                memory.hold(2 * len(chunk), "The body", may_wait=False)
                yield chunk
        except TimeoutError:
            raise HTTPException(408, "The body did not arrive in time.", {"Connection": "close"}) from None
        except ClientDisconnect:
            raise HTTPException(400, "The client hung up before the end of the body.") from None


class _Endpoint:
    """Passes a request to `Service.answer`, which sends the response itself.

    This is a class because Starlette expects a plain function to return its response instead.
    """

    def __init__(self, service: Service, handle: Handler) -> None:
        self._service, self._handle = service, handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.answer(self._handle, Request(scope, receive), send)


def _build_reply(handle: Handler, exchange: Exchange, body: bytes) -> tuple[Response, list[bytes]]:
    """Make the whole reply before any is sent, so that a fault in the last sample still sets the status."""
    pieces = []
    try:
        if exchange.request.headers.get("content-encoding", "identity").lower() != "identity":
            body = exchange.decompress(body, "The body")
        reply = handle(exchange, body)
        with contextlib.closing(reply.pieces):
            for piece in reply.pieces:
                exchange.memory.hold(len(piece), "The reply")
                pieces.append(piece)
    except _CLIENT_ERRORS as error:
        # The traceback's frames refer to the request's data. They would keep it in memory after its
        # reservation has ended, until the next garbage collection.
        traceback.clear_frames(error.__traceback__)
        refusal = _error_response(error.with_traceback(None))
        return refusal, [bytes(refusal.body)]
    headers = {"Content-Length": str(sum(map(len, pieces))), **reply.headers}
    return Response(None, 200, headers, reply.media_type), pieces


async def _send(head: Response, pieces: list[bytes], send: Send) -> None:
    """Send a reply in small writes. A large one would be copied into a buffer that no budget counts."""
    await send({"type": "http.response.start", "status": head.status_code, "headers": head.raw_headers})
    if sum(map(len, pieces)) <= _BYTES_PER_WRITE:
        await send({"type": "http.response.body", "body": b"".join(pieces)})
        return
    for piece in pieces:
        for start in range(0, len(piece), _BYTES_PER_WRITE):
            part = piece[start : start + _BYTES_PER_WRITE]
            await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body"})


async def _handle_http_error(request: Request, error: Exception) -> Response:
    return _error_response(error)


def _error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response({"error": error.detail}, error.status_code, error.headers)
    return json_response({"error": " ".join([str(error), *getattr(error, "__notes__", ())])}, 400)
