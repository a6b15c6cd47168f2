"""Closes the connections of clients that keep the server waiting."""

from __future__ import annotations

import asyncio

from uvicorn.protocols.http.auto import AutoHTTPProtocol

_LOOKS_PER_TIMEOUT = 10


def closing_protocol(timeout: float, most: int) -> type[asyncio.Protocol]:
    """uvicorn's protocol with a `timeout` in seconds, for at `most` so many connections.

    uvicorn by itself waits for ever for the head of a request, and for a client to read its reply.
    """

    class Protocol(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            # Looks are counted, and not seconds, so that a stall of the server's own costs no client.
            self._looks_in_vain = 0
            self._look()
            if len(self.connections) > most:
                transport.abort()

        def connection_lost(self, error: Exception | None) -> None:
            self._next_look.cancel()
            super().connection_lost(error)

        def resume_writing(self) -> None:
            self._looks_in_vain = 0
            super().resume_writing()

        def on_response_complete(self) -> None:
            self._looks_in_vain = 0
            super().on_response_complete()

        def _look(self) -> None:
            has_no_request = self.cycle is None or self.cycle.response_complete
            waits_for_client = has_no_request or self.transport.get_write_buffer_size() > 0
            self._looks_in_vain = self._looks_in_vain + 1 if waits_for_client else 0
            self._next_look = self.loop.call_later(timeout / _LOOKS_PER_TIMEOUT, self._look)
            if self._looks_in_vain > _LOOKS_PER_TIMEOUT:
                self.transport.abort()

    return Protocol
