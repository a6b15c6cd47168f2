"""The options that say how to read data, for the commands that have no workflow file to hold them."""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from typing import Any


def import_formats(words: Sequence[str]) -> None:
    """Run the file of ``--workflow`` before the other options are parsed, since it may declare some."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--workflow")
    with contextlib.suppress(argparse.ArgumentError):  # The command's own parser will say it.
        if (name := parser.parse_known_args(words)[0].workflow) is not None:
            from veles_lite.cli.workflow_file import find_workflow, imported_workflow

            with imported_workflow(find_workflow(name)):
                pass


def add_arguments(parser: argparse.ArgumentParser, for_inputs: bool = False) -> None:
    """Those of all formats; or with `for_inputs`, those that also apply to the inputs of prediction."""
    from veles_lite.loader.formats.options import option_groups

    if not for_inputs:
        parser.add_argument(
            "--workflow", metavar="FILE", help="a workflow file that defines formats or tasks"
        )
    headings: dict[str, Any] = {}
    for group in option_groups():
        for name, option in group.declared().items():
            if for_inputs and not option.for_inputs:
                continue
            if group.TITLE not in headings:
                headings[group.TITLE] = parser.add_argument_group(group.TITLE)
            keywords: dict[str, Any] = {"dest": name, "help": option.help.replace("%", "%%")}
            if option.parse is bool:
                keywords["action"] = argparse.BooleanOptionalAction
            else:
                keywords |= {
                    "type": _saying_why(option.parse),
                    "metavar": option.metavar,
                    "nargs": option.count,
                }
                keywords |= {
                    "choices": option.choices or None,
                    "action": "append" if option.repeats else None,
                }
            headings[group.TITLE].add_argument(f"--{option.flag or name.replace('_', '-')}", **keywords)


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The reading settings that `arguments` give."""
    from veles_lite.loader.formats.options import declared_options

    return {
        name: value for name in declared_options() if (value := getattr(arguments, name, None)) is not None
    }


def _saying_why(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def parsed(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse if isinstance(parse, type) else parsed
