"""The life of the server: uvicorn has a thread of its own, and the main thread computes."""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator

import uvicorn

from veles_lite.error import ConfigError
from veles_lite.serving.app import Service
from veles_lite.serving.batches import Batches
from veles_lite.serving.connections import closing_protocol
from veles_lite.serving.hosts import Hosts

_SECONDS_TO_FINISH = 120
#: Beside those with a request in hand. Each may hold some kilobytes of a request's head.
_SPARE_CONNECTIONS = 1024


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. See --host and --port.") from None
    # Connections inherit it. Without it, a response's body waits 40 ms for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def serve(service: Service, listener: socket.socket, hosts: Hosts, load: Callable[[], Batches]) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests in hand are answered."""
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # The client is told instead.
    settings = uvicorn.Config(
        hosts.guarding(service.app()),
        http=closing_protocol(service.limits.timeout, service.limits.requests + _SPARE_CONNECTIONS),
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    server = uvicorn.Server(settings)

    def answer_requests() -> None:
        try:
            server.run([listener])
        finally:
            if service.batches is not None:
                service.batches.close()

    host, port = listener.getsockname()[:2]
    (thread := threading.Thread(target=answer_requests, name="uvicorn")).start()
    try:
        service.batches = batches = load()
        with _stopping_on_signals(server):
            address = f"[{host}]" if ":" in host else host
            logging.getLogger("veles_lite").info(
                "Ready at http://%s:%d/ on %s.", address, port, batches.model.device
            )
            batches.work()
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def _stopping_on_signals(server: uvicorn.Server) -> Iterator[None]:
    """uvicorn takes signals itself only in the main thread."""
    before = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
