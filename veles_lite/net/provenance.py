"""Records which node a unit was made from, and which of its settings a user has assigned since.

If a user assigns ``unit.epsilon = 1.0``, a snapshot must store that value and not the node's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.net.layer import Settings

if TYPE_CHECKING:
    from veles_lite.net.node import Node
    from veles_lite.znicz.forward_base import Forward


class Provenance:
    """The node that a unit was made from, if any, and the settings that have been assigned since.

    A constructor or ``initialize`` may convert a setting, so the attribute may not be a valid keyword value.
    An attribute therefore replaces the node's setting only if it was changed outside those two methods.
    """

    def __init__(self) -> None:
        self.node: Node | None = None
        self._assigned: Settings = {}
        self._baseline: Settings = {}

    def note(self, unit: Forward, node: Node) -> None:
        """Record that `unit` has just been made from `node`."""
        self.node = node
        self.disregard_changes(unit)

    def assigned(self, unit: Forward) -> Settings:
        """Return the settings that somebody has assigned to `unit` since it was made."""
        now = unit.attribute_settings()
        return self._assigned | {
            key: now[key] for key in now if (key, now[key]) not in self._baseline.items()
        }

    def keep_changes(self, unit: Forward) -> None:
        """Count the changes so far as assignments, before the unit changes attributes by itself."""
        self._assigned = self.assigned(unit)

    def disregard_changes(self, unit: Forward) -> None:
        """Take the present attributes as the baseline, after the unit has changed them by itself."""
        self._baseline = unit.attribute_settings()


def plain(setting: Any) -> Any:
    """Return a setting as tuples, dicts and scalars, so that two can be compared, or raise `TypeError`."""
    if isinstance(setting, np.ndarray | np.generic):
        return plain(setting.tolist())
    if isinstance(setting, list | tuple):
        return tuple(map(plain, setting))
    if isinstance(setting, dict):
        return {key: plain(item) for key, item in setting.items()}
    if isinstance(setting, str | int | float | None):
        return setting
    raise TypeError(setting)
