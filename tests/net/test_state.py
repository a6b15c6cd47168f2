"""A stored state is checked by what a unit's class declares, wherever that class is defined."""

import pytest

from veles_lite.net.state import faults_of_state
from veles_lite.units import TrivialUnit
from veles_lite.znicz.updater import Updater


class Unchanged(Updater):
    pass


class Extended(Updater):
    STATE = ("notes",)


class Declared(TrivialUnit):
    FIXED_STATE = True


@pytest.mark.parametrize(
    ("cls", "is_checked"),
    [(Updater, True), (Unchanged, True), (Extended, False), (TrivialUnit, False), (Declared, True)],
)
def test_only_a_fixed_state_must_keep_its_types(cls, is_checked):
    faults = list(faults_of_state("unit", cls(None), {"count": 0}, {"count": [1]}))
    expected = "'count' of 'unit' is a list in the snapshot and a number here"
    assert faults == ([expected] if is_checked else [])
