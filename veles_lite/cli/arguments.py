"""The parser of the command line, and the options that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from veles_lite.cli.terminal import say
from veles_lite.runs import Run
from veles_lite.support.spelling import nearest_hint

#: These are those of `veles_lite.net.layer`, which would take long to import for ``--help``.
INPUT_PRECISIONS = ("ieee", "fast", "bfloat16", "float16")


class Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in a line or two.

    It takes no abbreviations of options, so that a new option never breaks a script.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **kwargs)

    @property
    def actions(self) -> list[argparse.Action]:
        """All positional arguments and options, in the order in which they were added."""
        return self._actions

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            message += f". {nearest_hint(unknown[1], self._option_string_actions)}"
        say(f"error: {message}\nSee '{self.prog} --help'.")
        raise SystemExit(2)


def at_least(minimum: int) -> Callable[[str], int]:
    """Return an argparse type for whole numbers from `minimum` up."""

    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be a whole number, {minimum} or more, not {text!r}")
        return int(text)

    return convert


def add_workflow_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that say which workflow to run, with which settings and where."""
    add = parser.add_argument
    add("workflow", metavar="WORKFLOW", help="a workflow file, or the name of a bundled workflow")
    add(
        "settings",
        nargs="*",
        default=[],
        metavar="CONFIG.py | root.a.b=VALUE",
        help="files that change the workflow's settings, and overrides of single ones",
    )
    add_device_arguments(parser)
    add_precision_argument(parser)
    add("-r", "--random-seed", type=at_least(0), metavar="N", help="the seed of all randomness (default: 0)")


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-a", "--backend", choices=("auto", "ocl", "numpy"), help="auto prefers a GPU, then OpenCL on the CPU"
    )
    add("-d", "--device", metavar="PLATFORM:DEVICE", help="an OpenCL device, as 'devices' lists them")


def add_precision_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input-precision",
        choices=INPUT_PRECISIONS,
        help="the precision of the operands of matrix products (default: each layer's own)",
    )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, metavar="PATH", help="use this data in place of the workflow's")
    add("--download", action="store_true", help="fetch the workflow's full data set, and keep it for later")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that name a trained model, and the workflow file that it may need."""
    parser.add_argument(
        "snapshot",
        metavar="SNAPSHOT",
        help="a snapshot, a run's folder for its best one, an ensemble's, an .onnx file or a hub name",
    )
    parser.add_argument(
        "--workflow",
        metavar="FILE",
        help="the workflow file, if it has units, a format or a task of your own, or is wired by hand",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="settings",
        metavar="CONFIG.py | root.a.b=VALUE",
        help="a setting of a hand-wired workflow that its snapshot lacks; may be repeated",
    )


def run_of(arguments: argparse.Namespace) -> Run:
    """Return the `Run` that a command's `arguments` describe. Its fields have the names of their options."""
    names = {field.name for field in dataclasses.fields(Run)}
    return Run(**{name: value for name, value in vars(arguments).items() if name in names})


def find_workflow_option(words: Sequence[str]) -> str | None:
    """Return the value of ``--workflow``, without parsing the other `words`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--workflow")
    with contextlib.suppress(argparse.ArgumentError):  # The command's own parser will report the mistake.
        return parser.parse_known_args(words)[0].workflow
    return None


def add_reading_arguments(parser: argparse.ArgumentParser, for_inputs: bool = False) -> None:
    """Add the options that the formats declare, which say how to read data.

    With `for_inputs`, add only those that also apply to the inputs of prediction.
    """
    from veles_lite.loader.formats.options import option_groups

    if not for_inputs:
        parser.add_argument(
            "--workflow", metavar="FILE", help="a workflow file that defines formats or tasks"
        )
    help_sections: dict[str, Any] = {}
    for group in option_groups():
        for name, option in group.declared().items():
            if for_inputs and not option.for_inputs:
                continue
            if group.TITLE not in help_sections:
                help_sections[group.TITLE] = parser.add_argument_group(group.TITLE)
            keywords: dict[str, Any] = {"dest": name, "help": option.help.replace("%", "%%")}
            if option.parse is bool:
                keywords["action"] = argparse.BooleanOptionalAction
            else:
                keywords |= {
                    "type": _as_argparse_type(option.parse),
                    "metavar": option.metavar,
                    "nargs": option.count,
                    "choices": option.choices or None,
                    "action": "append" if option.repeats else None,
                }
            help_sections[group.TITLE].add_argument(f"--{option.flag or name.replace('_', '-')}", **keywords)


def reading_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return those options of `add_reading_arguments` that were given, as a loader's keywords."""
    from veles_lite.loader.formats.options import declared_options

    return {
        name: value for name in declared_options() if (value := getattr(arguments, name, None)) is not None
    }


def _as_argparse_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap `parse` so that argparse shows the message of its `ValueError`."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    # For a type such as int, argparse's own message is the clearer one.
    return parse if isinstance(parse, type) else convert
