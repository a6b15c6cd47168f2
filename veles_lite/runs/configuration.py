"""Fills ``root`` for a run: from the workflow file, the stored run, the config files and the overrides."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.config import Config, recording_assignments, root
from veles_lite.error import ConfigError
from veles_lite.runs import PathLike, option
from veles_lite.runs.workflow_file import (
    apply_config_file,
    apply_override,
    flat,
    is_bundled,
    is_override,
    keys_of,
)
from veles_lite.search.space import defaults, describe
from veles_lite.snapshots.container import blaming
from veles_lite.snapshots.settings import (
    DATA_OPTION,
    Keys,
    Stored,
    StoredSettings,
    as_text,
    decode,
    encode,
    leaves,
)
from veles_lite.snapshots.upgrades import stored_settings

#: The backend belongs to the machine, so this setting is never stored or restored.
_BACKEND: Keys = ("common", "engine", "backend")


class Configuration:
    """The settings of one run. Make it once the workflow `file` has been executed.

    A resumed run keeps the settings in the `notes` of the file `source`, unless they are given anew. Editing
    one's own workflow file counts as giving a setting anew. A release that changes a bundled workflow does
    not.
    """

    def __init__(self, file: Path, notes: Mapping[str, Any] | None = None, source: Path = Path()) -> None:
        self._is_bundled, self._source = is_bundled(file), source
        #: The fingerprint of each setting as the workflow file has left it.
        self._of_file = _fingerprints()
        with blaming(source):
            self._stored = stored_settings(notes or {}, defaults(root))
            self._values = {keys: decode(text) for keys, (text, _) in self._stored.values.items() if text}
        #: The settings that this run's own config files and overrides give.
        self._given: set[Keys] = set()
        #: The stored settings that have been restored, because they differ from the workflow file's.
        self.kept: dict[Keys, Any] = {}
        #: The settings that this run's snapshots keep. `note_settings` and `resolve_epochs` fill it.
        self.record = StoredSettings()

    def apply(self, settings: Sequence[PathLike], overrides: Mapping[str, Any] | None = None) -> None:
        """Apply the config files and overrides in `settings`, the stored settings, and `overrides`."""
        overrides = overrides or {}
        texts = [word for word in settings if isinstance(word, str) and is_override(word)]
        # Config files see the workflow file's values, so that one which appends to a list may be repeated.
        with recording_assignments() as assigned:
            for file in (word for word in settings if word not in texts):
                apply_config_file(Path(file))
        now = _fingerprints()
        self._given = {
            keys
            for keys in now | self._of_file
            if now.get(keys) != self._of_file.get(keys) or _path(keys) in assigned
        }
        named = [keys_of(path.strip()) for path in (*(text.partition("=")[0] for text in texts), *overrides)]
        # An override of one item of a list, or of some settings of a group, leaves the others as stored.
        self._restore(self._given | {keys for keys in now if list(keys) in named}, now)
        with recording_assignments() as assigned:
            for text in texts:
                apply_override(text)
            for path, value in overrides.items():
                root.override(keys_of(path), value)
        for keys, _ in leaves(root):
            if _path(keys) in assigned or any(tuple(path[: len(keys)]) == keys for path in named):
                self._given.add(keys)
        self._refuse_lost_objects()

    def resolve_data(self, given: PathLike | None, download: bool) -> PathLike | None:
        """Return the path of the run's data: the stored one, unless the run says anew where its data is."""
        places = self._stored.data
        if not places or given is not None or download or self._was_given("data_path"):
            return given
        typed, absolute = Path(places[0]), Path(places[-1])
        # The path as it was typed still works if the project has moved as a whole.
        if typed.exists() and (not absolute.exists() or typed.samefile(absolute)):
            return typed
        if not absolute.exists():
            raise ConfigError(
                f"The run of {self._source} read its data from {absolute}, which is not there. "
                f"Say where it is with {option('data', 'PATH')}."
            )
        return absolute

    def resolve_epochs(self, given: int | None, of_workflow: int | None) -> int | None:
        """Return the run's option `epochs`: the `given` number, or else the stored one.

        The stored number is dropped if the workflow now has another limit, `of_workflow`, than it had then.
        """
        is_as_stored = of_workflow == self._stored.workflow_epochs or self._is_bundled
        if given is None and is_as_stored and not self._was_given("epochs", "max_epochs"):
            given = self._stored.epochs
        self.record.epochs, self.record.workflow_epochs = given, of_workflow
        return given

    def note_settings(self, data: PathLike | None) -> None:
        """Record `root` as it stands, and the run's option `data`."""
        now = _fingerprints()
        given = self._given | {keys for keys, stored in self._stored.values.items() if stored.was_given}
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
        """Return the `kept` settings as overrides, such as ``"root.a.b=1"``."""
        return [f"{_path(keys)}={_literal(value)}" for keys, value in self.kept.items()]

    def to_notes(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries for a snapshot's notes: the `record`, and all of `config` as text for people."""
        return {"settings": _as_texts(config), **self.record.to_notes()}

    def _was_given(self, *names: str) -> bool:
        """Whether this run gives a setting whose last key is one of `names`."""
        return any(keys[-1] in names for keys in self._given)

    def _restore(self, replaced: set[Keys], now: Mapping[Keys, str]) -> None:
        """Put the stored settings into `root`, but for those that the run has `replaced`."""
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
        """Raise `ConfigError` if a given setting could not be stored, and is not given again."""
        for keys, (text, was_given) in self._stored.values.items():
            if was_given and text is None and not _overlaps(keys, self._given):
                raise ConfigError(
                    f"The run of {self._source} was given {_path(keys)}, which is of a kind that its "
                    "snapshot does not keep. Repeat the config file or the override that set it."
                )


def changes_since(notes: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yield the path, old text and new text of each setting that differs from a snapshot's `notes`."""
    if isinstance(stored := notes.get("settings"), dict):
        for path, now in _as_texts(config).items():
            if isinstance(was := stored.get(path), str) and was != now:
                yield path, was, now


def _as_texts(config: Mapping[str, Any]) -> dict[str, str]:
    return {path: as_text(value) for path, value in flat(config).items()}


def _fingerprints() -> dict[Keys, str]:
    """Return a text for each setting that changes whenever it does, even within a list."""
    return {keys: encode(value) or describe(value) for keys, value in leaves(defaults(root))}


def _group(keys: Keys) -> Config:
    """Return the node that `keys` lead to, and make it if need be, in place of any plain value."""
    node = root
    for depth, name in enumerate(keys, 1):
        if not isinstance(vars(node).get(name), Config):
            setattr(node, name, Config(_path(keys[:depth])))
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
