"""A single unit: its links, demands, gates, interfaces, copies and state."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from zope.interface import Interface, implementer

from veles_lite.dummy import DummyUnit, DummyWorkflow
from veles_lite.error import BadFormatError, MissingAttributeError, UnknownKeywordError
from veles_lite.memory import Array
from veles_lite.mutable import Bool
from veles_lite.units import NotInitializedError, TrivialUnit, Unit


class Stateful(Unit):
    STATE = ("weights", "steps", "done", "history")

    def __init__(self, workflow, *, scale=1, **kwargs):
        super().__init__(workflow, **kwargs)
        self.scale, self.steps, self.history = scale, 0, []
        self.weights, self.done = Array(np.zeros(3)), Bool()

    def init_unpickled(self):
        super().init_unpickled()
        self.scratch_ = ["fresh"]

    def run(self):
        self.steps += 1


def test_control_links_and_unlinks():
    a, b, c = (TrivialUnit(None, name=name) for name in "abc")
    assert c.link_from(b, a).link_from(a) is c
    b.link_from(a)
    assert (c.links_from, a.links_to) == ([b, a], [b, c])
    assert c.unlink_from(b).links_from == [a] and b.links_to == []
    c.link_from(b)
    assert b.unlink_before().links_from == [] and b.links_to == [c]
    assert a.unlink_after().links_to == [] and c.links_from == [b]
    b.link_from(a).unlink_all()
    assert not (a.links_to or b.links_from or b.links_to or c.links_from)
    with pytest.raises(TypeError, match="only be linked from units"):
        a.link_from("b")


def test_data_links_are_live_for_every_kind_of_value_and_per_instance():
    source = DummyUnit(count=1, rows=[1])
    linked, other = DummyUnit(), DummyUnit(count=5)
    linked.link_attrs(source, "count", ("mine", "rows"))
    source.count, source.rows = 2, [2]
    assert (linked.count, linked.mine, other.count) == (2, [2], 5)
    assert linked.data_links["mine"] == (source, "rows", False)
    assert not hasattr(other, "mine")


def test_only_a_two_way_link_can_be_assigned():
    source = DummyUnit(count=1, flag=Bool())
    reader = DummyUnit().link_attrs(source, "count", "flag")
    writer = DummyUnit().link_attrs(source, "count", two_way=True)
    with pytest.raises(RuntimeError, match="two_way=True"):
        reader.count = 3
    writer.count = 4
    reader.flag <<= True
    assert (source.count, reader.count, bool(source.flag)) == (4, 4, True)


def test_links_chain_but_never_in_a_circle():
    a = DummyUnit(x=1)
    b = DummyUnit().link_attrs(a, ("y", "x"))
    c = DummyUnit().link_attrs(b, ("z", "y"))
    a.x = 9
    assert c.z == 9
    with pytest.raises(ValueError, match="to itself"):
        a.link_attrs(c, ("x", "z"))


def test_bad_links_name_the_culprit():
    source = DummyUnit(output=1)
    with pytest.raises(MissingAttributeError, match=r"'ouptut'.*Did you mean 'output'"):
        DummyUnit().link_attrs(source, ("input", "ouptut"))
    with pytest.raises(TypeError, match="link_attrs takes"):
        DummyUnit().link_attrs(source, ["input", "output"])


def test_demands():
    unit = TrivialUnit(None, name="hungry")
    unit.demand("input", "labels")
    unit.input = 0
    with pytest.raises(MissingAttributeError, match="'hungry' demands 'labels'"):
        unit.initialize()
    unit.undemand("labels")
    unit.initialize()
    assert unit.is_initialized


@pytest.mark.parametrize("gate", ["gate_block", "gate_skip", "ignores_gate"])
def test_a_gate_takes_only_a_flag_and_can_be_linked(gate):
    unit, source = TrivialUnit(None), DummyUnit(flag=Bool())
    with pytest.raises(TypeError, match="takes a Bool"):
        setattr(unit, gate, True)
    unit.link_attrs(source, (gate, "flag"))
    source.flag <<= True
    assert getattr(unit, gate) and not getattr(TrivialUnit(None), gate)


def test_an_unknown_keyword_is_refused_with_the_nearest_one():
    with pytest.raises(
        UnknownKeywordError, match=r"Stateful takes no keyword 'scael'\. Did you mean 'scale'"
    ):
        Stateful(None, scael=2)


def test_runs_are_guarded_and_counted_once_through_super():
    class Child(Stateful):
        def run(self):
            super().run()

    unit = Child(None)
    with pytest.raises(NotInitializedError):
        unit.run()
    unit.initialize()
    assert not unit.run_was_called
    unit.run()
    unit.run()
    unit.stopped = True
    unit.run()
    assert (unit.steps, unit.run_calls) == (2, 2)
    assert unit.average_run_time == unit.total_run_time / 2 > 0


def test_interfaces_are_really_verified():
    class IScaler(Interface):
        def scale(factor): ...

    @implementer(IScaler)
    class WrongSignature(TrivialUnit):
        def scale(self): ...

    class Undeclared(TrivialUnit):
        def scale(self, factor): ...

    class CannotRun(Unit):
        pass

    with pytest.raises(NotImplementedError, match=r"(?s)does not live up to IScaler.*scale"):
        WrongSignature(None).verify_interface(IScaler)
    with pytest.raises(NotImplementedError, match="does not declare IScaler"):
        Undeclared(None).verify_interface(IScaler)
    with pytest.raises(NotImplementedError, match=r"(?s)IUnit.*run"):
        CannotRun(None).initialize()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda unit: pickle.loads(pickle.dumps(unit))])
def test_a_copy_keeps_links_and_makes_transient_attributes_anew(clone):
    workflow = DummyWorkflow()
    source = Stateful(workflow, name="source", scale=2)
    reader = Stateful(workflow).link_from(source).link_attrs(source, "scale")
    reader.gate_skip = ~source.done
    reader.scratch_.append("used")
    reader.initialize()
    twin = clone(reader)
    twin_source = twin.workflow["source"]
    twin_source.scale = 5
    twin_source.done <<= True
    assert (twin.scale, reader.scale) == (5, 2)
    assert (bool(twin.gate_skip), bool(reader.gate_skip)) == (False, True)
    assert twin.links_from == [twin_source]
    assert twin.scratch_ == ["fresh"] and not twin.is_initialized


def test_links_work_after_unpickling_in_another_process():
    linked = DummyUnit().link_attrs(DummyUnit(theirs=7), ("mine", "theirs"))
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).mine)"
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(linked)).strip() == b"7"


def test_state_is_a_copy_and_goes_back_in_place():
    unit = Stateful(None)
    weights, done = unit.weights, unit.done
    state = unit.get_state()
    unit.weights.assign(1)
    unit.done <<= True
    unit.history.append(1)
    unit.set_state(state)
    assert unit.weights is weights and unit.done is done
    assert (weights.mem.tolist(), bool(done), unit.history) == ([0, 0, 0], False, [])
    with pytest.raises(BadFormatError, match=r"'weights'.*\(3,\).*\(4,\)"):
        unit.set_state({"weights": np.zeros(4)})


def test_linked_state_is_left_to_its_owner():
    borrower = Stateful(None).link_attrs(Stateful(None), "weights")
    assert set(borrower.get_state()) == {"steps", "done", "history"}
