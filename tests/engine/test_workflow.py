"""The scheduler: the order of units, gates, loops, nesting, stalls, stopping and results."""

import copy
import json
import logging
import pickle

import numpy as np
import pytest
from zope.interface import implementer

from veles_lite.error import GraphError, MissingAttributeError
from veles_lite.mutable import Bool
from veles_lite.plumbing import FireStarter, Repeater
from veles_lite.result_provider import IResultProvider
from veles_lite.units import TrivialUnit, Unit
from veles_lite.workflow import Workflow


class Step(Unit):
    """Appends its name to `trace` at each run, and is `done` after every `limit`-th run."""

    def __init__(self, workflow, name, trace, limit=1):
        super().__init__(workflow, name=name)
        self.trace, self.limit, self.done, self.stops = trace, limit, Bool(), 0

    def run(self):
        self.trace.append(self.name)
        self.done <<= (self.run_calls + 1) % self.limit == 0

    def stop(self):
        self.stops += 1


def graph(edges, parent=None, trace=None):
    """A workflow of Steps from pairs of letters such as ``"^a ab b$"``, with ^ and $ for start and end."""
    workflow, trace = Workflow(parent), [] if trace is None else trace
    units = {"^": workflow.start_point, "$": workflow.end_point}
    for source, target in edges.split():
        for name in (source, target):
            if name not in units:
                units[name] = Step(workflow, name, trace)
        units[target].link_from(units[source])
    return workflow, trace


def loop(count, parent=None, trace=None, name="a"):
    workflow, trace = Workflow(parent), [] if trace is None else trace
    repeater = Repeater(workflow).link_from(workflow.start_point)
    step = Step(workflow, name, trace, count).link_from(repeater)
    workflow.end_point.link_from(step).gate_block = ~step.done
    back = TrivialUnit(workflow).link_from(step)
    back.gate_block = step.done
    repeater.link_from(back)
    return workflow, trace


def run(workflow):
    workflow.initialize()
    workflow.run()


def test_a_join_waits_for_all_and_siblings_go_by_name():
    workflow, trace = graph("^c ^a ab bd cd d$")
    run(workflow)
    assert "".join(trace) == "acbd"


@pytest.mark.parametrize("edges", ["^a ab b$ xy", "^a ab b$ xy ax", "^a b$ xy ax xb"])
def test_an_inserted_unit_runs_once_even_if_it_followed_its_predecessor_already(edges):
    workflow, trace = graph(edges)
    inserted = workflow["x"].insert_after(workflow["a"])
    assert inserted.links_from == [workflow["a"]] and workflow["a"].links_to == [inserted]
    run(workflow)
    assert "".join(trace) == "axby"


def test_a_unit_cannot_be_inserted_after_itself():
    workflow, _ = graph("^a a$")
    with pytest.raises(GraphError, match="after itself"):
        workflow["a"].insert_after(workflow["a"])


def test_a_skipped_unit_passes_the_signal_on():
    workflow, trace = graph("^a ab b$")
    workflow["a"].gate_skip <<= True
    run(workflow)
    assert trace == ["b"]


def test_a_blocked_unit_holds_back_all_that_follows():
    workflow, trace = graph("^a ^x xy ab bc c$")
    workflow["x"].gate_block <<= True
    run(workflow)
    assert "".join(trace) == "abc"


def test_a_unit_that_ignores_its_gate_runs_on_every_signal():
    workflow, trace = graph("^a ^b aj bj bc cd d$")
    workflow["j"].ignores_gate <<= True
    run(workflow)
    assert trace.count("j") == 2


def test_a_long_loop_needs_no_recursion():
    workflow, trace = loop(5000)
    run(workflow)
    assert len(trace) == 5000


def test_a_nested_workflow_makes_a_whole_pass_each_time():
    outer, trace = loop(3, name="outer")
    inner, _ = loop(2, outer, trace, name="inner")
    inner.link_from(outer["Repeater"])
    outer["outer"].unlink_before().link_from(inner)
    run(outer)
    assert trace == ["inner", "inner", "outer"] * 3
    assert outer.is_main and not inner.is_main
    assert inner["inner"] in outer.walk()


def test_a_workflow_can_run_again():
    workflow, trace = loop(2)
    run(workflow)
    workflow.run()
    assert len(trace) == 4


@pytest.mark.parametrize(
    ("edges", "blocked", "message"),
    [
        ("^a ^b aj bj j$", "b", "Step 'j' waits for Step 'b'"),
        ("^a ab b$", "b", "Step 'b' is held by its gate_block"),
        ("^a ab", None, "no control link leads on from Step 'b'"),
        ("^a ab ba b$", None, "Step 'a' waits for Step 'b'"),
    ],
)
def test_a_stall_says_who_waits_for_what(edges, blocked, message):
    workflow, _ = graph(edges)
    if blocked:
        workflow[blocked].gate_block <<= True
    with pytest.raises(GraphError, match=message):
        run(workflow)


def test_initialize_waits_for_a_link_that_a_later_unit_fills():
    class Late(TrivialUnit):
        size = None

        def initialize(self, size, **kwargs):
            self.size = size

    workflow, _ = graph("^a")
    late = Late(workflow).link_from(workflow["a"])
    workflow["a"].link_attrs(late, "size").demand("size")
    workflow.initialize(size=3)
    assert workflow["a"].is_initialized and workflow["a"].size == 3
    with pytest.raises(GraphError, match="Step 'a' waits for 'size' from Late"):
        late.size = None
        workflow.initialize(size=None)


def test_initialize_that_cannot_progress_is_an_error():
    class Stubborn(TrivialUnit):
        def initialize(self, **kwargs):
            return True

    workflow, _ = graph("^a")
    workflow["a"].demand("input")
    with pytest.raises(MissingAttributeError, match="Step 'a' demands 'input'"):
        workflow.initialize()
    workflow["a"].input = 1
    Stubborn(workflow).link_from(workflow["a"])
    with pytest.raises(GraphError, match="Stubborn keeps asking for a retry"):
        workflow.initialize()


def test_dependency_order_puts_a_join_after_its_longest_branch(caplog):
    workflow, _ = graph("^a ^j ab bc cj j$ xy")
    assert [unit.name for unit in workflow.units_in_dependency_order][1:-1] == list("abcj")
    workflow.initialize()
    assert "No control link leads to Step 'x'" in caplog.text


def test_every_unit_is_stopped_after_an_error_even_if_a_hook_fails():
    class Faulty(Unit):
        def run(self):
            raise KeyboardInterrupt

        def stop(self):
            raise OSError("in stop")

    workflow, _ = graph("^a")
    Faulty(workflow).link_from(workflow["a"])
    last = Step(workflow, "z", []).link_from(workflow["Faulty"])
    with pytest.raises(OSError, match="in stop"):
        run(workflow)
    assert (workflow["a"].stops, last.stops) == (1, 1)


def test_stop_ends_the_run_after_the_current_unit():
    class Stopper(Unit):
        def run(self):
            self.workflow.stop()

    workflow, trace = graph("^a b$")
    workflow["b"].link_from(Stopper(workflow).link_from(workflow["a"]))
    run(workflow)
    assert trace == ["a"]


def test_stopping_the_outer_workflow_ends_a_nested_loop_too():
    class Stopper(Unit):
        def run(self):
            outer.stop()

    outer = Workflow()
    inner, trace = loop(50, outer)
    outer.end_point.link_from(inner.link_from(outer.start_point))
    Stopper(inner).link_from(inner["a"])
    run(outer)
    assert trace == ["a"]


def test_a_fire_starter_revives_stopped_units():
    workflow, trace = graph("^a")
    workflow.initialize()
    starter = FireStarter(workflow, units=[workflow["a"]])
    starter.initialize()
    workflow["a"].stopped = True
    starter.run()
    workflow["a"].run()
    assert trace == ["a"]


def test_lookup():
    workflow, _ = graph("^a a$")
    twins = [TrivialUnit(workflow, name="twin") for _ in range(2)]
    assert workflow["twin"] == twins
    assert workflow[workflow.index_of(workflow["a"])].name == "a"
    assert len(workflow) == len(list(workflow)) == 5
    with pytest.raises(KeyError, match="Did you mean 'twin'"):
        workflow["twni"]


def test_results_are_gathered_and_written(tmp_path):
    @implementer(IResultProvider)
    class Scorer(TrivialUnit):
        def get_metric_names(self):
            return {"score", "counts"}

        def get_metric_values(self):
            return {"score": np.float32(0.5), "counts": np.arange(2)}

    workflow = Workflow(result_file=tmp_path / "new" / "results.json")
    workflow.end_point.link_from(Scorer(workflow).link_from(workflow.start_point))
    run(workflow)
    assert json.loads(workflow.result_file.read_text()) == {"score": 0.5, "counts": [0, 1]}


def test_run_time_statistics(caplog):
    workflow, _ = graph("^a ab b$")
    run(workflow)
    workflow["a"].total_run_time, workflow["b"].total_run_time = 10.0, 30.0
    assert workflow.get_unit_run_time_stats()[0] == ("Step", 40.0)
    assert workflow.get_unit_run_time_stats(by_name=True)[:2] == [("b", 30.0), ("a", 10.0)]
    with caplog.at_level(logging.INFO, "veles_lite"):
        workflow.print_stats(by_name=True, top_number=1)
    assert "75.0%" in caplog.text and "25.0%" not in caplog.text


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda workflow: pickle.loads(pickle.dumps(workflow))])
def test_a_copy_of_a_deep_workflow_runs_on_its_own(clone):
    workflow, trace = Workflow(), []
    last = workflow.start_point
    for number in range(600):
        last = Step(workflow, str(number), trace).link_from(last).link_attrs(last, ("before", "name"))
    workflow.end_point.link_from(last)
    twin = clone(workflow)
    run(twin)
    assert twin["0"].trace == [str(number) for number in range(600)] and trace == []
    assert twin["599"].before == "598"
