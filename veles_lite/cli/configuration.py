"""Fills ``root`` for a run: the workflow file, then the stored run, then config files and overrides."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.cli.overrides import apply_override, is_override, keys_of
from veles_lite.cli.stored_settings import DATA_OPTION, Keys, Stored, StoredSettings, decode, encode, leaves
from veles_lite.cli.workflow_file import apply_config_file
from veles_lite.config import Config, recording_assignments, root
from veles_lite.error import ConfigError
from veles_lite.search.space import defaults, describe
from veles_lite.support.files import bundled_folder

#: It belongs to the machine, like ``-a``.
_BACKEND: Keys = ("common", "engine", "backend")


class Configuration:
    """The settings of one run. Make it once the workflow `file` has been executed.

    A run that goes on keeps the settings in the `notes` of its `source`, unless they are given anew. An edit
    of the user's own workflow file gives a setting anew, and a change of a bundled one by a release does not.
    """

    def __init__(self, file: Path, notes: Mapping[str, Any] | None = None, source: Path = Path()) -> None:
        from veles_lite.snapshots.container import blaming

        self._is_bundled, self._source = file.parent == bundled_folder("workflows"), source
        self._of_file = _fingerprints()
        with blaming(source):
            self._stored = StoredSettings.from_notes(notes or {}, defaults(root))
            self._values = {keys: decode(text) for keys, (text, _) in self._stored.values.items() if text}
        #: The settings that this command names, and the stored ones that differ from the workflow file's.
        self._anew: set[Keys] = set()
        self.kept: dict[Keys, Any] = {}
        #: What this run's snapshots keep. `note_settings` and `resolve_epochs` fill it.
        self.record = StoredSettings()

    def apply(self, words: Sequence[str], overrides: Mapping[str, Any] | None = None) -> None:
        """Apply the config files and overrides in `words`, the stored settings, and at last `overrides`."""
        overrides, texts = overrides or {}, list(filter(is_override, words))
        # Config files see the workflow file's values, so that one which appends to a list may be repeated.
        with recording_assignments() as assigned:
            for file in (word for word in words if not is_override(word)):
                apply_config_file(Path(file))
        now = _fingerprints()
        self._anew = {
            keys
            for keys in now | self._of_file
            if now.get(keys) != self._of_file.get(keys) or _path(keys) in assigned
        }
        named = [keys_of(path.strip()) for path in (*(text.partition("=")[0] for text in texts), *overrides)]
        # An override of one item of a list, or of some settings of a group, leaves the others as stored.
        self._restore(self._anew | {keys for keys in now if list(keys) in named}, now)
        with recording_assignments() as assigned:
            for text in texts:
                apply_override(text)
            for path, value in overrides.items():
                root.override(keys_of(path), value)
        for keys, _ in leaves(root):
            if _path(keys) in assigned or any(tuple(path[: len(keys)]) == keys for path in named):
                self._anew.add(keys)
        self._refuse_lost_objects()

    def resolve_data(self, arguments: argparse.Namespace) -> None:
        """Give `arguments` the stored ``--data``, unless the command says where the data is."""
        places = self._stored.data
        if not places or arguments.data is not None or arguments.download or self._names("data_path"):
            return
        typed, absolute = Path(places[0]), Path(places[-1])
        # The path as it was typed serves a project that has moved as a whole.
        is_same = typed.exists() and (not absolute.exists() or typed.samefile(absolute))
        arguments.data = typed if is_same else absolute
        if not arguments.data.exists():
            raise ConfigError(
                f"The run of {self._source} read its data from {absolute}, which is not there. "
                "Say where it is with --data PATH."
            )

    def resolve_epochs(self, option: int | None, of_workflow: int | None) -> int | None:
        """Return what ``--epochs`` comes to. The stored one yields to a new number in the workflow."""
        is_as_stored = of_workflow == self._stored.workflow_epochs or self._is_bundled
        if option is None and is_as_stored and not self._names("epochs", "max_epochs"):
            option = self._stored.epochs
        self.record.epochs, self.record.workflow_epochs = option, of_workflow
        return option

    def note_settings(self, data: Path | None) -> None:
        """Record `root` as it stands, and the path of ``--data``."""
        now = _fingerprints()
        given = self._anew | {keys for keys, stored in self._stored.values.items() if stored.was_given}
        given |= {keys for keys in now if now[keys] != self._of_file.get(keys)}
        # What a user's own file sets is never restored, and may be private.
        self.record.values = {
            keys: Stored(encode(value), keys in given)
            for keys, value in leaves(root)
            if (keys in given or self._is_bundled)
            and keys != _BACKEND
            and (keys != DATA_OPTION or data is None)
        }
        self.record.removed = [keys for keys in self._of_file if not _overlaps(keys, now)]
        if data is not None:
            self.record.data = [str(Path(data).expanduser()), str(Path(data).expanduser().absolute())]

    def kept_as_overrides(self) -> list[str]:
        """Spell the `kept` settings as on a command line."""
        return [f"{_path(keys)}={_literal(value)}" for keys, value in self.kept.items()]

    def _names(self, *names: str) -> bool:
        return any(keys[-1] in names for keys in self._anew)

    def _restore(self, replaced: set[Keys], now: Mapping[Keys, str]) -> None:
        for keys in self._stored.removed:
            if not _overlaps(keys, replaced):
                vars(_group(keys[:-1])).pop(keys[-1], None)
        for keys, value in self._values.items():
            text, was_given = self._stored.values[keys]
            is_kept = was_given or (self._is_bundled and keys in self._of_file)
            if is_kept and keys != _BACKEND and text != now.get(keys) and not _overlaps(keys, replaced):
                setattr(_group(keys[:-1]), keys[-1], value)
                self.kept[keys] = value

    def _refuse_lost_objects(self) -> None:
        for keys, (text, was_given) in self._stored.values.items():
            if was_given and text is None and not _overlaps(keys, self._anew):
                raise ConfigError(
                    f"The run of {self._source} was given {_path(keys)}, which is of a kind that its "
                    "snapshot does not keep. Repeat the config file or the override that set it."
                )


def _fingerprints() -> dict[Keys, str]:
    """Return a text for each setting that changes whenever it does, even within a list."""
    return {keys: encode(value) or describe(value) for keys, value in leaves(defaults(root))}


def _group(keys: Keys) -> Config:
    """Return the node that `keys` lead to, and make it if need be, in place of any plain value."""
    node = root
    for name in keys:
        if not isinstance(vars(node).get(name), Config):
            setattr(node, name, Config(f"{node._path}.{name}"))
        node = vars(node)[name]
    return node


def _overlaps(keys: Keys, others: Iterable[Keys]) -> bool:
    """Whether one of `others` is this setting, lies within it or holds it."""
    return any(keys[: len(other)] == other[: len(keys)] for other in others)


def _literal(value: object) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return repr(str(value) if isinstance(value, Path) else value)


def _path(keys: Keys) -> str:
    return ".".join(["root", *keys])
