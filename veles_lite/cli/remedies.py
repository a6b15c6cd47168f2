"""Words the advice in error messages for a user of the command line.

Library code names a setting as a `Term`, such as ``keyword("batch_size", 8)`` (see `support.remedies`). The
classes here spell that term as the user would type it: as the option ``--batch-size 8``, as an override
``root.mine.batch_size=8``, or as an edit of the workflow file. A term whose value is ``...`` has only a name.
`spell` returns None for a term that the user cannot give.
"""

from __future__ import annotations

import argparse
import contextlib
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from veles_lite.cli.arguments import Parser
from veles_lite.config import root
from veles_lite.runs.workflow_file import flatten_settings, is_bundled
from veles_lite.settings import keywords_of
from veles_lite.support.remedies import Interface, Term

#: The argparse ``dest`` of each setting whose option has a different name.
_DESTS = {"data_path": "data", "max_epochs": "epochs"}
#: The options that messages spell in their short form, as the manual does.
_SHORT_OPTIONS = ("-w", "-r")
#: The class of the options that may be repeated, for which argparse has no public name.
_AppendAction = type(argparse.ArgumentParser(add_help=False).add_argument("--any", action="append"))


class Options(Interface):
    """Spells a setting as the option of a command whose ``dest`` is the setting's name."""

    def __init__(self, parser: Parser) -> None:
        self._actions = {action.dest: action for action in parser.actions if action.option_strings}

    def spell(self, term: Term) -> str | None:
        action = self._actions.get(term.name) or self._actions.get(_DESTS.get(term.name, ""))
        if term.is_code or action is None:
            return None
        option = next(
            name for name in action.option_strings if name.startswith("--") or name in _SHORT_OPTIONS
        )
        if term.value is ...:
            return option
        if isinstance(action, argparse.BooleanOptionalAction):
            return option if term.value else f"--no-{option[2:]}"
        if action.nargs == 0:
            return option if term.value == action.const else None
        values = term.value if isinstance(term.value, list | tuple) else [term.value]
        if isinstance(action, _AppendAction):
            return " ".join(_with_value(option, _option_text(value)) for value in values)
        if action.nargs is not None:
            return shlex.join([option, *map(_option_text, values)])
        return _with_value(option, _option_text(term.value))


class Overrides(Interface):
    """Spells a setting for a run: as one of its `options`, else as an override, else as an edit of `file`.

    A bundled workflow is not for editing, so its `file` is None.
    """

    def __init__(self, options: Options, file: Path | None) -> None:
        self._options, self._file = options, file

    def spell(self, term: Term) -> str | None:
        if option := self._options.spell(term):
            return option
        settings = flatten_settings(root.__content__)
        paths = [path for path in settings if path.endswith(f".{term.name}")]
        # An override is advised only if a single setting in ``root`` has this name.
        if len(paths) == 1 and not term.is_code:
            return paths[0] if term.value is ... else shlex.quote(f"{paths[0]}={_literal(term.value)}")
        if self._file is None:
            return None
        if term.is_code or (dict_name := _name_of_dict_for(term.name, settings)) is None:
            return f"{super().spell(term)} in {self._file.name}"
        entry = f'"{term.name}"' if term.value is ... else f'"{term.name}": {_literal(term.value)}'
        return f"{entry} in {dict_name} of {self._file.name}"


def spelling_for_run(parser: Parser, workflow: Path) -> contextlib.AbstractContextManager[None]:
    """Within the block, spell advice for a run of the file `workflow` by the command of `parser`."""
    return Overrides(Options(parser), None if is_bundled(workflow) else workflow).in_use()


def _name_of_dict_for(name: str, paths: Iterable[str]) -> str | None:
    """Name the dict of a workflow file that takes the setting `name`, if that is a loader's."""
    from veles_lite.loader import FileLoader
    from veles_lite.loader.formats.options import declared_options

    if name not in (options := declared_options()):
        return "the loader_config" if name in keywords_of(FileLoader) else None
    # A file may keep its reading options in a group, such as root.mine.reading, and use that group for more
    # than the loader_config. So the advice names the group that holds most of these options.
    groups: Counter[str] = Counter()
    for path in paths:
        *parents, setting = path.split(".")
        if len(parents) > 2 and setting in options:  # The first two are "root" and the workflow's name.
            groups[parents[-1]] += 1
    return f'the "{groups.most_common(1)[0][0]}" settings' if groups else "the loader_config"


def _with_value(option: str, word: str) -> str:
    # A bare decimal mark would pass for the punctuation of its sentence.
    quoted = f"'{word}'" if word in (".", ",") else shlex.quote(word)
    # Argparse would take a separate word that starts with a dash for another option.
    return f"{option}{'=' if word.startswith('-') else ' '}{quoted}"


def _option_text(value: object) -> str:
    """Return `value` as the text that an option of a format takes for it."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list | tuple):  # A pair is a size, such as 32x48.
        return ("x" if len(value) == 2 else ",").join(map(str, value))
    return "none" if value is None or value is False else str(value)


def _literal(value: object) -> str:
    """Return `value` as a literal with double quotes, which can stand within a shell's single ones."""
    text = repr(value)
    can_swap_quotes = '"' not in text and "\\" not in text
    return text.replace("'", '"') if can_swap_quotes else text
