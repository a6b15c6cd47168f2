"""Declared settings, and the checks of their values."""

import inspect
import math

import numpy as np
import pytest

from veles_lite import settings
from veles_lite.dummy import DummyUnit
from veles_lite.error import ConfigError, MissingAttributeError, UnknownKeywordError
from veles_lite.settings import (
    DEMANDED,
    REQUIRED,
    boolean,
    either,
    fixed,
    integer,
    integers,
    number,
    one_of,
    optional,
    setting,
)
from veles_lite.units import TrivialUnit


class Window(TrivialUnit):
    size = setting(REQUIRED, "The side of the window.", integer(1))
    stride = setting(1, "The stride as (x, y).", integers(2, least=1), may_change=True)
    cache = setting(None, "The size of the cache.", number(0), stored=False)


class Global(Window):
    size = fixed(1, "its window is the whole image")
    stride = 3


def test_settings_are_keywords_and_attributes_in_their_normal_form():
    unit = Window(None, size=np.int64(3))
    assert (unit.size, type(unit.size), unit.stride, unit.cache) == (3, int, (1, 1), None)
    parameters = inspect.signature(Window).parameters
    assert parameters["size"].default is inspect.Parameter.empty and parameters["stride"].default == 1
    assert settings.required_keywords(Window) == ("size",)
    assert settings.unstored_settings(Window) == {"cache", "view_group"}
    assert settings.changeable_settings(Window) == {"stride", "cache", "view_group"}
    with pytest.raises(ConfigError, match=r"Window needs 'size'\. The side of the window"):
        Window(None)


def test_a_subclass_changes_a_default_or_takes_the_keyword_away():
    assert (Global(None).size, Global(None).stride, Window(None, size=1).stride) == (1, (3, 3), (1, 1))
    assert "size" not in inspect.signature(Global).parameters
    assert inspect.signature(Global).parameters["stride"].default == 3
    with pytest.raises(UnknownKeywordError, match="takes no keyword 'size': its window is the whole image"):
        Global(None, size=2)


def test_a_hand_written_constructor_adds_keywords_and_may_supply_required_ones():
    class Square(Window):
        def __init__(self, workflow, *, area=4, **kwargs):
            super().__init__(workflow, size=math.isqrt(area), **kwargs)

    assert Square(None, area=9, stride=2).size == 3 and not settings.required_keywords(Square)
    with pytest.raises(UnknownKeywordError, match="Did you mean 'area'"):
        Square(None, aera=9)


def test_values_that_are_assigned_or_linked_later_are_checked_at_initialize():
    unit, source = Window(None, size=1), DummyUnit(stride=2)
    unit.size = 0
    with pytest.raises(ConfigError, match="'size' of Window must be a whole number of at least 1, not 0"):
        unit.initialize()
    unit.size = 1
    unit.link_attrs(source, "stride").initialize()
    assert unit.checked_setting("stride") == (2, 2)
    source.stride = 0
    with pytest.raises(ConfigError, match="'stride' of Window"):
        unit.initialize()


def test_a_demanded_setting_may_wait_until_initialize():
    class Late(TrivialUnit):
        count = setting(DEMANDED, "A count.", integer())

    with pytest.raises(MissingAttributeError, match="demands 'count'"):
        Late(None).initialize()


@pytest.mark.parametrize(
    ("check", "given", "normal", "refused"),
    [
        (number(0, 1, below=True), np.float32(0), 0.0, [1, -0.1, math.nan, True, "0", None]),
        (number(0, above=True), 2, 2.0, [0, math.inf, 10**400]),
        (number(finite=False), -math.inf, -math.inf, ["inf"]),
        (integer(1, 3), np.int8(3), 3, [0, 4, 2.0, True]),
        (integers(2, least=0), [1, 2], (1, 2), [(1,), (1, -1), "12", 1.5, np.array(1)]),
        (integers(), 5, (5,), [[[1]]]),
        (boolean, np.True_, True, ["yes", 2, None, np.ones(2)]),
        (optional(either(integer(), one_of("same"))), None, None, ["valid", 0.5]),
    ],
)
def test_a_check_gives_the_normal_form_and_refuses_the_rest(check, given, normal, refused):
    found = check(given, "x")
    assert (found, type(found)) == (normal, type(normal)) and check(found, "x") == normal
    for value in refused:
        with pytest.raises(ConfigError, match="'x' must be"):
            check(value, "x")


def test_a_misspelt_word_is_answered_with_the_nearest_one():
    with pytest.raises(ConfigError, match=r"must be 'sgd' or 'adam', not 'Adam'\. Did you mean 'adam'\?"):
        one_of("sgd", "adam")("Adam", "optimizer")
