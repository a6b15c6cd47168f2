"""The routes, and what guards them."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

import numpy as np
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.loader._findings import quoted
from veles_lite.prediction import Model
from veles_lite.serving import _inference, _people
from veles_lite.serving._batches import Batches
from veles_lite.serving._requests import Limits, Question, json_response

_SECONDS_FOR_A_BODY = 60
_AGAIN_SOON = {"Retry-After": "1"}
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:; "
    "connect-src 'self'"
)
Reader = Callable[[Request, bytes, Model, Limits], Question]


class Service:
    """It is live at once, and ready when it has been given its `batches`."""

    def __init__(self, name: str, limits: Limits, token: str | None) -> None:
        self.batches: Batches | None = None
        self._name, self._limits, self._token = name, limits, token
        self._in_hand = 0
        self._html = resources.files(__package__).joinpath("page.html").read_bytes()

    def app(self) -> Starlette:
        routes = [
            Route("/", self._page),
            Route("/predict", self._description),
            Route("/predict", self._answering(_people.question), methods=["POST"]),
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
        ]
        for model in ("/v2/models/{name}", f"/v2/models/{{name}}/versions/{_inference.VERSION}"):
            routes += [
                Route(model, self._model_metadata),
                Route(f"{model}/ready", self._ready),
                Route(f"{model}/infer", self._answering(_inference.question), methods=["POST"]),
            ]
        mistakes = (HTTPException, BadFormatError, ConfigError, LoaderError)
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(mistakes, _refusal))

    async def _page(self, request: Request) -> Response:
        return HTMLResponse(self._html, headers={"Content-Security-Policy": _PAGE_POLICY})

    async def _live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def _ready(self, request: Request) -> Response:
        self._batches_for(request)
        return json_response({**request.path_params, "ready": True})

    async def _server_metadata(self, request: Request) -> Response:
        self._authorize(request)
        return json_response(_inference.SERVER)

    async def _model_metadata(self, request: Request) -> Response:
        self._authorize(request)
        return json_response(_inference.metadata(self._batches_for(request).model, self._name))

    async def _description(self, request: Request) -> Response:
        self._authorize(request)
        model = self._batches_for(request).model
        return json_response(_inference.metadata(model, self._name) | _people.description(model))

    def _answering(self, read: Reader) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            self._authorize(request)
            batches, most = self._batches_for(request), self._limits.requests
            if self._in_hand >= most:
                raise HTTPException(
                    503, f"The queue is full, with {most:,} requests. Try again.", _AGAIN_SOON
                )
            self._in_hand += 1
            try:
                body = await self._body(request)
                samples, reply = await asyncio.to_thread(self._read, read, request, body, batches.model)
                answers = await asyncio.wrap_future(batches.submit(samples))
                return await asyncio.to_thread(lambda: reply(_finite(answers)))
            finally:
                self._in_hand -= 1

        return answer

    def _authorize(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if self._token and not (
            scheme.lower() == b"bearer" and secrets.compare_digest(given, self._token.encode())
        ):
            advice = "The token is missing or wrong. Send it as 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def _batches_for(self, request: Request) -> Batches:
        if (name := request.path_params.get("name", self._name)) != self._name:
            raise HTTPException(404, f"There is no model {quoted(name)}. This one is {self._name!r}.")
        if self.batches is None:
            raise HTTPException(503, "The model is still being loaded.", _AGAIN_SOON)
        return self.batches

    async def _body(self, request: Request) -> bytes:
        self._limits.check_bytes(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                async for chunk in request.stream():
                    self._limits.check_bytes(size := size + len(chunk))
                    chunks.append(chunk)
        except TimeoutError:
            raise HTTPException(
                408, f"The body did not arrive within {_SECONDS_FOR_A_BODY} seconds."
            ) from None
        except ClientDisconnect:
            raise HTTPException(400, "The client hung up before the end of the body.") from None
        return b"".join(chunks)

    def _read(self, read: Reader, request: Request, body: bytes, model: Model) -> Question:
        if request.headers.get("content-encoding", "identity") != "identity":
            body = self._limits.unpacked(body, "The body")
        return read(request, body, model, self._limits)


def _finite(answers: np.ndarray) -> np.ndarray:
    if not (is_finite := np.isfinite(answers).reshape(len(answers), -1).all(1)).all():
        raise BadFormatError(f"The net overflows on sample {is_finite.argmin()}, whose values are too large.")
    return answers


async def _refusal(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return json_response({"error": error.detail}, error.status_code, error.headers)
    return json_response({"error": " ".join([str(error), *getattr(error, "__notes__", ())])}, 400)
