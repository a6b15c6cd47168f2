"""The ``veles-lite`` command, which parses options and prints. The work is done by the library.

Each module of `commands` is a sub-command of that name, with ``HELP``, ``add_arguments(parser)`` and
``run(arguments) -> int``. Any other first word names a workflow, which the module `training` runs.
"""

import argparse
import contextlib
import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType

from veles_lite import __version__
from veles_lite.cli import commands
from veles_lite.cli.arguments import Parser, find_workflow_option
from veles_lite.cli.remedies import Options
from veles_lite.cli.terminal import escape_unencodable_output, logging_to_stderr, say
from veles_lite.distributed.launcher import report_errors_once_per_host
from veles_lite.error import UserError
from veles_lite.runs import memory
from veles_lite.runs.workflow_file import bundled_workflows, find_workflow, imported_workflow
from veles_lite.support.files import is_user_fixable
from veles_lite.support.process import collect_garbage_seldom, resend_lost_interrupts

__all__ = ["main"]

_PROGRAM = "veles-lite"
#: These commands make their objects once and then end, so they leave little garbage.
_BRIEF_COMMANDS = ("export", "inspect", "pack", "predict")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code: 0, 2 for the user's mistake, or 130 after Ctrl-C.

    Any other error is raised.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    escape_unencodable_output()
    resend_lost_interrupts()
    if argv is None and words and words[0] in _BRIEF_COMMANDS:  # The process is this command's own.
        collect_garbage_seldom()
    try:
        with contextlib.ExitStack() as stack:
            with (
                report_errors_once_per_host()
            ):  # Under MPI, only one process on each host prints a usage error.
                command, arguments = _parse(words, stack)
            with logging_to_stderr(arguments.verbosity), Options(arguments.parser).in_use():
                return _run(command, arguments)
    except SystemExit as request:  # From argparse, after help or a usage error.
        if isinstance(request.code, int):
            return request.code
        raise
    except UserError as error:  # A file that defines options has failed to load.
        return _report_mistake(error, str(error))
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    except BrokenPipeError:  # The program that reads stdout has ended, as ``head`` does.
        # Python flushes stdout at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def command_names() -> list[str]:
    """Return the names of the sub-commands, without importing them."""
    return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))


def _parse(words: list[str], stack: contextlib.ExitStack) -> tuple[ModuleType, argparse.Namespace]:
    """Return the command and its arguments, which also hold its ``parser`` and any ``workflow_module``.

    The file of ``--workflow`` may define formats, whose options the parser needs. So if the command's module
    sets ``READS_DATA``, that file is executed first. It stays imported until `stack` is closed.
    """
    module = None
    if words and words[0] in command_names():
        name, *words = words
        command = importlib.import_module(f"{commands.__name__}.{name}")
        parser = Parser(prog=f"{_PROGRAM} {name}", description=command.HELP)
        if getattr(command, "READS_DATA", False) and (file := find_workflow_option(words)) is not None:
            module = stack.enter_context(imported_workflow(find_workflow(file)))
    else:
        command = importlib.import_module(f"{__name__}.training")
        wants_help = not words or "-h" in words or "--help" in words
        parser = Parser(
            prog=_PROGRAM, description=command.HELP, epilog=_help_epilog() if wants_help else None
        )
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
    parser.set_defaults(parser=parser, workflow_module=module)
    return command, parser.parse_intermixed_args(words)


def _help_epilog() -> str:
    """Return the end of the help, which lists the bundled workflows and the commands."""
    lines = [
        f"bundled workflows:\n  {', '.join(bundled_workflows())}\n",
        "commands, each with its own --help:",
    ]
    for name in command_names():
        lines.append(f"  {name:<10}{importlib.import_module(f'{commands.__name__}.{name}').HELP}")
    return "\n".join(lines)


def _run(command: ModuleType, arguments: argparse.Namespace) -> int:
    try:
        with memory.explaining_out_of_memory(lambda: _options_to_lower(arguments)):
            return command.run(arguments)
    except UserError as error:
        return _report_mistake(error, str(error))
    except OSError as error:
        if not is_user_fixable(error):
            raise
        return _report_mistake(
            error, f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
        )


def _options_to_lower(arguments: argparse.Namespace) -> str:
    """Return the advice for a command that has run out of memory."""
    options = {"image_size": "--size", "batch_size": "--batch-size"}
    named = [option for name, option in options.items() if name in arguments]
    return f"Lower {' or '.join(named)}." if named else ""


def _report_mistake(error: Exception, message: str) -> int:
    """Print the user's mistake with its advice, and return the exit code for it."""
    logging.getLogger("veles_lite").debug("The error came from here:", exc_info=error)
    say(f"error: {message}")
    for advice in getattr(error, "__notes__", ()):
        say(advice, in_full=True)
    return 2
