"""``veles-lite serve``, which reads its options and starts the HTTP server of `veles_lite.serving`."""

import argparse
import logging
import os
import re

from veles_lite.backends import select_device
from veles_lite.cli.arguments import (
    add_device_arguments,
    add_model_arguments,
    add_precision_argument,
    at_least,
)
from veles_lite.error import ConfigError
from veles_lite.support.extras import import_extra

HELP = "Answer HTTP requests with a trained net: a page, /predict and the Open Inference Protocol."

_TOKEN_VARIABLE = "VELES_LITE_TOKEN"
_DEFAULT_BATCH_SIZE = 16
#: The options that take a whole number: each one's flag, default and help.
_NUMERIC_OPTIONS = (
    ("--batch-size", _DEFAULT_BATCH_SIZE, "the most samples in one pass"),
    ("--max-body-mb", 32, "the most MiB in a request"),
    ("--max-samples", 1024, "the most samples in a request"),
    ("--max-queue", 128, "the most open requests"),
    ("--max-memory-mb", 1024, "the most MiB for all requests together, of which one may take three quarters"),
    ("--client-timeout", 10, "the seconds after which an idle or stalled connection is closed"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add(
        "--host",
        default="127.0.0.1",
        help=f"0.0.0.0 lets other machines in; then set {_TOKEN_VARIABLE} (default: %(default)s)",
    )
    add("--port", type=at_least(0), default=8180, help="0 takes a free one (default: %(default)s)")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name under which the server is asked, as through a proxy; may be repeated",
    )
    add(
        "--name",
        type=_parse_model_name,
        default="model",
        help="as in /v2/models/NAME/infer (default: %(default)s)",
    )
    for flag, default, meaning in _NUMERIC_OPTIONS:
        add(flag, type=at_least(1), default=default, metavar="N", help=f"{meaning} (default: {default})")
    add_device_arguments(parser)
    add_precision_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    for module in ("starlette", "uvicorn", "python_multipart"):
        import_extra(module, "serve", "Serving")
    from veles_lite.runs.models import open_members
    from veles_lite.serving import server
    from veles_lite.serving.app import Service
    from veles_lite.serving.batches import load_batches
    from veles_lite.serving.memory import use_one_heap
    from veles_lite.serving.requests import Limits

    use_one_heap()
    log, token = logging.getLogger("veles_lite"), os.environ.get(_TOKEN_VARIABLE, "").strip()
    limits = Limits(
        body_bytes=arguments.max_body_mb << 20,
        samples=arguments.max_samples,
        requests=arguments.max_queue,
        memory_bytes=arguments.max_memory_mb << 20,
        timeout=arguments.client_timeout,
    )
    max_waiting = limits.samples * limits.requests
    # The default batch size is allowed with any limits.
    if arguments.batch_size > max(max_waiting, _DEFAULT_BATCH_SIZE):
        raise ConfigError(
            f"A batch of {arguments.batch_size:,} could never be filled, since --max-samples and --max-queue "
            f"let at most {max_waiting:,} samples wait. Lower --batch-size."
        )
    with (
        server.listen(arguments.host, arguments.port) as listener,
        open_members(
            arguments.snapshot, arguments.workflow, arguments.settings, arguments.input_precision
        ) as members,
    ):
        hosts = server.Hosts(arguments.host, server.is_loopback(listener), arguments.allow_host)
        if not (token or server.is_loopback(listener)):
            log.warning(
                "Whoever can reach this machine can use the model. Set %s to ask for a token.",
                _TOKEN_VARIABLE,
            )
        device = select_device(arguments.backend, arguments.device)
        service = Service(arguments.name, limits, token)
        server.serve(service, listener, hosts, lambda: load_batches(members, device, arguments.batch_size))
    return 0


def _parse_model_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text):
        raise argparse.ArgumentTypeError(f"must be letters, digits, dots and dashes, not {text!r}")
    return text
