"""The profiler's table and trace. In a trace, the track 1 is the host and the track 2 the device."""

import json
from itertools import pairwise

import pytest

from tests.support import device_for
from tests.training.nets import Probe, results_of, trained, workflow_of
from veles_lite.error import ConfigError
from veles_lite.profiler import Profiler


def events_of(profiler, path):
    profiler.write_trace(path)
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_device_times_are_those_of_the_events(tmp_path, monkeypatch):
    device, launches, workflow = device_for("cpu", profiling=True), [], workflow_of()
    workflow.initialize(device=device)
    layer = workflow.forwards[0]

    def listen(kernel, event):
        launches.append((kernel.owner == layer.name and layer.run_calls > 0, event))

    monkeypatch.setattr(device, "on_launch", listen)
    with Profiler(workflow) as profiler:
        workflow.run()
    assert device.on_launch is listen and "run" not in vars(layer)
    (totals,) = (unit for unit in profiler.units if unit.name == layer.name)
    seconds = (
        sum(event.profile.end - event.profile.start for is_counted, event in launches if is_counted) / 1e9
    )
    assert (totals.runs, totals.flops) == (8, 8 * 2 * 16 * 6 * 8)
    assert totals.device_seconds == pytest.approx(seconds) and seconds > 0
    heading, *rows = (line.split() for line in profiler.table().splitlines()[:-2])
    assert heading[:5] == ["Unit", "Runs", "Device", "ms", "Share"]
    assert sum(float(cell[:-1]) for row in rows for cell in row if cell[-1] == "%") == pytest.approx(
        100, abs=1
    )
    events = events_of(profiler, tmp_path / "trace.json")
    kernels = [event for event in events if event["tid"] == 2]
    assert len(kernels) == len(launches)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 0.002 for a, b in pairwise(kernels))
    assert events[0]["tid"] == 1 and events[0]["ts"] >= 0
    assert results_of(workflow) == results_of(trained(workflow_of(), device_for("cpu")))


def test_memory_stays_bounded(tmp_path):
    workflow = workflow_of(epochs=8, batch=2)
    probe = workflow.link_after_step(Probe(workflow, lambda: len(profiler._pending)))
    workflow.initialize(device=device_for("cpu", profiling=True))
    with Profiler(workflow, trace_limit=500) as profiler:
        workflow.run()
    assert sum(unit.launches for unit in profiler.units) > 2000 and max(probe.seen) <= 1024
    events = events_of(profiler, tmp_path / "trace.json")
    assert 490 <= len(events) <= 510 and {event["tid"] for event in events} == {1, 2}


def test_numpy_is_timed_on_the_host(tmp_path):
    (workflow := workflow_of()).initialize(device=device_for("numpy"))
    with Profiler(workflow) as profiler:
        workflow.run()
    table = profiler.table()
    assert "Host ms" in table and "Device" not in table and "gd_softmax_2" in table
    assert len(events_of(profiler, tmp_path / "trace.json")) == sum(unit.run_calls for unit in workflow)


def test_what_cannot_be_profiled_is_refused():
    workflow = workflow_of()
    with pytest.raises(ConfigError, match="Initialize"), Profiler(workflow):
        pass
    workflow.initialize(device=device_for("cpu"))
    with pytest.raises(ConfigError, match="profiling=True"), Profiler(workflow):
        pass
