"""Shared flags, which ``<<=`` sets in place, and linked attributes."""

import itertools
import pickle

import numpy as np
import pytest

from veles_lite.mutable import Bool, link


def test_derived_flags_follow_their_sources():
    a, b = Bool(), Bool()
    derived = [~a, a & b, a | b, a ^ b, ~(a & ~b), True & a]
    for x, y in itertools.product((False, True), repeat=2):
        a <<= x
        b <<= np.bool_(y)
        assert list(map(bool, derived)) == [not x, x and y, x or y, x != y, not x or y, x]


def test_setting_from_a_flag_takes_its_present_value_and_from_a_callable_every_later_one():
    source, copy, live = Bool(True), Bool(), Bool()
    copy <<= source
    live <<= lambda: bool(source)
    source <<= False
    assert (bool(copy), bool(live)) == (True, False)
    live <<= True
    assert live


def test_what_cannot_be_set():
    flag = Bool()
    derived = ~flag
    with pytest.raises(RuntimeError, match="derived"):
        derived <<= True
    with pytest.raises(TypeError, match="not int"):
        flag <<= 1


def test_callbacks():
    flag, seen = Bool(), []
    flag.on_true, flag.on_false = lambda f: seen.append("up"), lambda f: seen.append("down")
    flag <<= True
    flag <<= False
    assert seen == ["up", "down"]


def test_a_derived_flag_follows_the_copy_of_its_source_after_pickling():
    flag = Bool()
    copy, opposite = pickle.loads(pickle.dumps((flag, ~flag)))
    copy <<= True
    assert not opposite and not flag
    assert opposite.expression == ("^", copy, True)


def test_link_works_on_plain_objects_and_spares_other_instances():
    class Thing:
        size = "default"

    source, target, bystander = Thing(), Thing(), Thing()
    source.size = 1
    link(target, "size", source, "size")
    source.size = 2
    assert (target.size, bystander.size, Thing.size) == (2, "default", "default")
    del target.size
    assert target.size == "default"


def test_a_property_still_serves_unlinked_instances():
    class Thing:
        other = 7

        @property
        def size(self):
            return self._size

        @size.setter
        def size(self, value):
            self._size = 2 * value

    linked, plain = Thing(), Thing()
    link(linked, "size", plain, "other")
    plain.size = 4
    assert (linked.size, plain.size) == (7, 8)
