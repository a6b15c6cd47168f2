"""How a live unit's settings relate to those that it was made with."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.net.layer import Settings

if TYPE_CHECKING:
    from veles_lite.net.node import Node


class Origin:
    """The node that a unit was made from, if any, and the settings that have been assigned since.

    A constructor or ``initialize`` may keep a setting in another form than it takes. So an attribute counts
    as a setting only once somebody else has changed it.
    """

    def __init__(self) -> None:
        self.node: Node | None = None
        self._assigned: Settings = {}
        self._seen: Settings = {}

    def note(self, unit: Any, node: Node) -> None:
        self.node = node
        self.disregard_changes(unit)

    def assigned(self, unit: Any) -> Settings:
        now = unit.attribute_settings()
        return self._assigned | {key: now[key] for key in now if (key, now[key]) not in self._seen.items()}

    def keep_changes(self, unit: Any) -> None:
        self._assigned = self.assigned(unit)

    def disregard_changes(self, unit: Any) -> None:
        self._seen = unit.attribute_settings()


def plain(setting: Any) -> Any:
    """A setting in one spelling, so that two can be compared. Raises `TypeError` if it is no plain data."""
    if isinstance(setting, np.ndarray | np.generic):
        return plain(setting.tolist())
    if isinstance(setting, list | tuple):
        return tuple(map(plain, setting))
    if isinstance(setting, dict):
        return {key: plain(item) for key, item in setting.items()}
    if isinstance(setting, str | int | float | None):
        return setting
    raise TypeError(setting)
