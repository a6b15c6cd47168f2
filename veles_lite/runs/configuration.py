"""Fills ``root`` for a run: from the workflow file, the stored run, the config files and the overrides.

``root`` is the global tree of settings, and a setting's `Keys` are its path in that tree. The *stored run* is
the one that is being resumed, whose settings lie in its snapshot's notes. A setting is *given* if a config
file or an override has set it, and not just the workflow file.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.config import Config, recording_assignments, root
from veles_lite.error import ConfigError
from veles_lite.runs import PathLike, spell_option
from veles_lite.runs.workflow_file import (
    apply_config_file,
    apply_override,
    flatten_settings,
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

    A resumed run keeps the settings in the `notes` of the file `source`, unless they are given again. A
    change to the user's own workflow file takes effect, except where the stored run was given that setting.
    A change to a bundled workflow, which a new release may bring, does not.
    """

    def __init__(self, file: Path, notes: Mapping[str, Any] | None = None, source: Path = Path()) -> None:
        self._is_bundled, self._source = is_bundled(file), source
        #: The fingerprint of each setting as the workflow file has left it.
        self._file_fingerprints = _fingerprints()
        with blaming(source):
            self._stored = stored_settings(notes or {}, defaults(root))
            self._values = {keys: decode(text) for keys, (text, _) in self._stored.values.items() if text}
        #: The settings that this run's own config files and overrides give.
        self._given: set[Keys] = set()
        #: The stored settings that have been restored, because they differ from the workflow file's.
        self.kept: dict[Keys, Any] = {}
        #: The settings that this run's snapshots keep. `record_settings` and `resolve_epochs` fill it.
        self.record = StoredSettings()

    def apply(self, settings: Sequence[PathLike], overrides: Mapping[str, Any] | None = None) -> None:
        """Apply the config files and overrides in `settings`, the stored settings, and `overrides`."""
        overrides = overrides or {}
        override_texts = [word for word in settings if isinstance(word, str) and is_override(word)]
        # Config files come before the stored settings. Otherwise one that appends to a list would append to
        # the stored list, which has its items already.
        with recording_assignments() as assigned:
            for file in (word for word in settings if word not in override_texts):
                apply_config_file(Path(file))
        now = _fingerprints()
        self._given = {
            keys
            for keys in now | self._file_fingerprints
            if now.get(keys) != self._file_fingerprints.get(keys) or _path(keys) in assigned
        }
        paths = [*(text.partition("=")[0] for text in override_texts), *overrides]
        overridden = [keys_of(path.strip()) for path in paths]
        # An override of one item of a list, or of some settings of a group, leaves the others as stored.
        self._restore(self._given | {keys for keys in now if list(keys) in overridden}, now)
        with recording_assignments() as assigned:
            for text in override_texts:
                apply_override(text)
            for path, value in overrides.items():
                root.override(keys_of(path), value)
        # An override within a setting, such as of one item of a list, counts as giving that setting.
        for keys, _ in leaves(root):
            if _path(keys) in assigned or any(tuple(path[: len(keys)]) == keys for path in overridden):
                self._given.add(keys)
        self._require_unstored_settings()

    def resolve_data(self, given: PathLike | None, download: bool) -> PathLike | None:
        """Return the path of the run's data: the stored one, unless the run says anew where its data is."""
        paths = self._stored.data  # The path as it was typed, and then as an absolute one.
        if not paths or given is not None or download or self._was_given("data_path"):
            return given
        typed, absolute = Path(paths[0]), Path(paths[-1])
        # The path as it was typed still works if the project has moved as a whole.
        if typed.exists() and (not absolute.exists() or typed.samefile(absolute)):
            return typed
        if not absolute.exists():
            raise ConfigError(
                f"The run of {self._source} read its data from {absolute}, which is not there. "
                f"Say where it is with {spell_option('data', 'PATH')}."
            )
        return absolute

    def resolve_epochs(self, given: int | None, workflow_epochs: int | None) -> int | None:
        """Return the run's option `epochs`: the `given` number, or else the stored one.

        The stored number is dropped if the workflow's own limit, `workflow_epochs`, has changed since.
        """
        is_as_stored = workflow_epochs == self._stored.workflow_epochs or self._is_bundled
        if given is None and is_as_stored and not self._was_given("epochs", "max_epochs"):
            given = self._stored.epochs
        self.record.epochs, self.record.workflow_epochs = given, workflow_epochs
        return given

    def record_settings(self, data: PathLike | None) -> None:
        """Record `root` as it stands, and the run's option `data`."""
        now = _fingerprints()
        given = self._given | {keys for keys, stored in self._stored.values.items() if stored.was_given}
        given |= {keys for keys in now if now[keys] != self._file_fingerprints.get(keys)}
        # Values from the user's own workflow file are left out: they are not restored, and may be private.
        self.record.values = {
            keys: Stored(encode(value), keys in given)
            for keys, value in leaves(root)
            if (keys in given or self._is_bundled)
            and keys != _BACKEND
            and (keys != DATA_OPTION or data is None)
        }
        self.record.removed = [keys for keys in self._file_fingerprints if not _overlaps(keys, now)]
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
        """Put the stored settings into `root`, except those that this run has `replaced`.

        `now` has the present fingerprints, so that a setting that has not changed is not reported as `kept`.
        """
        for keys in self._stored.removed:
            if not _overlaps(keys, replaced):
                vars(_ensure_group(keys[:-1])).pop(keys[-1], None)
        for keys, value in self._values.items():
            text, was_given = self._stored.values[keys]
            is_kept = was_given or (self._is_bundled and keys in self._file_fingerprints)
            if is_kept and keys != _BACKEND and text != now.get(keys) and not _overlaps(keys, replaced):
                setattr(_ensure_group(keys[:-1]), keys[-1], value)
                self.kept[keys] = value

    def _require_unstored_settings(self) -> None:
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
    return {path: as_text(value) for path, value in flatten_settings(config).items()}


def _fingerprints() -> dict[Keys, str]:
    """Return a text for each setting. Comparing two such texts shows any change, even one within a list."""
    return {keys: encode(value) or describe(value) for keys, value in leaves(defaults(root))}


def _ensure_group(keys: Keys) -> Config:
    """Return the node that `keys` lead to, and make it if need be, in place of any plain value."""
    node = root
    for depth, name in enumerate(keys, 1):
        if not isinstance(vars(node).get(name), Config):
            setattr(node, name, Config(_path(keys[:depth])))
        node = vars(node)[name]
    return node


def _overlaps(keys: Keys, others: Iterable[Keys]) -> bool:
    """Whether the path `keys` equals one of `others`, or one of the two paths is the start of the other."""
    return any(keys[: len(other)] == other[: len(keys)] for other in others)


def _literal(value: object) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return repr(str(value) if isinstance(value, Path) else value)


def _path(keys: Keys) -> str:
    return ".".join(["root", *keys])
