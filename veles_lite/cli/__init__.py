"""The ``veles-lite`` command.

Every module here whose name has no leading underscore is a sub-command of that name, with ``HELP``,
``add_arguments(parser)`` and ``run(arguments) -> int``, and perhaps ``before_parsing(words)``. Any other
first word is a workflow to run.
"""

import argparse
import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from veles_lite import __version__
from veles_lite.cli import commands, memory
from veles_lite.cli.interfaces import Options
from veles_lite.cli.terminal import Parser, logging_to_stderr, say, spell_out_what_stdout_lacks
from veles_lite.distributed.launcher import one_voice
from veles_lite.error import UserError
from veles_lite.support.interrupts import resend_lost_interrupts
from veles_lite.support.mistakes import is_mendable

__all__ = ["main"]

_PROGRAM = "veles-lite"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line. Returns 0, 2 for the user's mistake, or 130 after Ctrl-C; other errors pass."""
    words = list(sys.argv[1:] if argv is None else argv)
    spell_out_what_stdout_lacks()
    resend_lost_interrupts()
    try:
        with one_voice():
            command, parser = _command(words)
            arguments = parser.parse_intermixed_args(words if parser.prog == _PROGRAM else words[1:])
        with logging_to_stderr(arguments.verbosity), Options(parser).in_use():
            return _run(command, arguments)
    except SystemExit as request:  # From argparse, after help or a usage error.
        if isinstance(request.code, int):
            return request.code
        raise
    except UserError as error:  # A file that defines options has failed to load.
        return _refuse(error, str(error))
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    except BrokenPipeError:  # The reader has left, as ``head`` does. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def command_names() -> list[str]:
    """The sub-commands, found without importing them."""
    return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))


def _command(words: list[str]) -> tuple[Any, Parser]:
    if words and words[0] in command_names():
        command = importlib.import_module(f"{commands.__name__}.{words[0]}")
        parser = Parser(prog=f"{_PROGRAM} {words[0]}", description=command.HELP)
        getattr(command, "before_parsing", lambda words: None)(words[1:])
    else:
        command = importlib.import_module(f"{__name__}.training")
        wants_help = not words or "-h" in words or "--help" in words
        parser = Parser(prog=_PROGRAM, description=command.HELP, epilog=_overview() if wants_help else None)
        parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    command.add_arguments(parser)
    parser.add_argument(
        "-v",
        "--verbosity",
        choices=("debug", "info", "warning", "error"),
        default="info",
        metavar="LEVEL",
        help="debug (with tracebacks), info, or warning or error (without progress)",
    )
    if not words and parser.prog == _PROGRAM:
        parser.print_help(sys.stderr)
        raise SystemExit(2)
    return command, parser


def _overview() -> str:
    from veles_lite.cli.workflow_file import bundled_workflows

    lines = [
        f"bundled workflows:\n  {', '.join(bundled_workflows())}\n",
        "commands, each with its own --help:",
    ]
    for name in command_names():
        lines.append(f"  {name:<10}{importlib.import_module(f'{commands.__name__}.{name}').HELP}")
    return "\n".join(lines)


def _run(command: Any, arguments: argparse.Namespace) -> int:
    try:
        with memory.explained(lambda: memory.lower_options(vars(arguments))):
            return command.run(arguments)
    except UserError as error:
        return _refuse(error, str(error))
    except OSError as error:
        if not is_mendable(error):
            raise
        return _refuse(
            error, f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
        )


def _refuse(error: Exception, message: str) -> int:
    logging.getLogger("veles_lite").debug("The error came from here:", exc_info=error)
    say(f"error: {message}")
    for advice in getattr(error, "__notes__", ()):
        say(advice, whole=True)
    return 2
