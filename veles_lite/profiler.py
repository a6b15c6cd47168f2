"""Measures where a run's time goes, as a table by unit and as a trace that Perfetto can show."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import perf_counter_ns
from typing import Any, NamedTuple, Self

from veles_lite.backends import OpenCLDevice
from veles_lite.drawing.outline import label_text
from veles_lite.error import ConfigError
from veles_lite.kernels import Kernel
from veles_lite.support.files import replacing
from veles_lite.units import Unit
from veles_lite.workflow import Workflow

__all__ = ["Profiler", "UnitProfile"]

#: The host is never this many launches ahead of the device, so reading older events does not wait.
_EVENTS_IN_FLIGHT = 1024
#: The numbers of the two tracks in a trace.
_HOST, _DEVICE = 1, 2
#: A unit that launches no kernel is left out of the table if it takes less than this share of the time.
_SMALLEST_SHARE_LISTED = 0.002

#: A device's ``on_launch``, which is called with the kernel and the ``pyopencl.Event`` of each launch.
_LaunchListener = Callable[[Kernel, Any], None]


@dataclasses.dataclass
class UnitProfile:
    """The totals over a unit's runs. `flops` and `bytes` are what its ``work`` method declares."""

    name: str
    runs: int = 0
    launches: int = 0
    device_seconds: float = 0.0
    host_seconds: float = 0.0
    flops: int = 0
    bytes: int = 0


class _Launch(NamedTuple):
    """A launch whose times have not been read from its event yet."""

    totals: UnitProfile
    kernel: str
    event: Any
    #: The host's time at the launch, in nanoseconds.
    queued_at: int


class _Span(NamedTuple):
    """One bar of the trace: a unit's run, or one of its kernels. Times are the host's, in nanoseconds."""

    track: int
    unit: str
    kernel: str
    start: int
    duration: int


class Profiler:
    """Times the units of an initialized workflow while it is entered with ``with``.

    An OpenCL device must have been made with ``profiling=True``. The totals leave out each unit's first run,
    in which drivers compile, unless it was the only one. The trace keeps the first `trace_limit` events.
    """

    def __init__(self, workflow: Workflow, *, trace_limit: int = 50_000) -> None:
        self._workflow, self._trace_limit = workflow, trace_limit
        #: For each unit, the totals of its first run and those of its later runs.
        self._totals: dict[Unit, tuple[UnitProfile, UnitProfile]] = {}
        #: The totals of the unit that is running, to which launches are charged.
        self._running: UnitProfile | None = None
        self._pending: deque[_Launch] = deque()
        self._trace: list[_Span] = []
        self._has_dropped_events = self._on_device = False
        #: The host's time that the trace shows as 0.
        self._time_origin = perf_counter_ns()
        #: What has to be added to a time of the device's clock to give the host's.
        self._device_clock_offset: int | None = None
        self._tick_nanoseconds: float = 1
        self._wall_seconds = 0.0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if not self._workflow.is_initialized:
            raise ConfigError(f"Initialize {self._workflow} before profiling it.")
        units = [unit for unit in self._workflow.walk() if not isinstance(unit, Workflow)]
        found = (getattr(unit, "device", None) for unit in units)
        devices = {device for device in found if isinstance(device, OpenCLDevice)}
        if not all(device.profiling for device in devices):
            raise ConfigError("Profiling needs a device that was made with OpenCLDevice(profiling=True).")
        self._on_device = bool(devices)
        for device in devices:
            self._undo.callback(setattr, device, "on_launch", device.on_launch)
            device.on_launch = self._launch_listener(device.on_launch)
        for unit in units:
            # An attribute of the instance hides the class's method, until `__exit__` removes it.
            vars(unit)["run"] = self._timed_run(unit)
            self._undo.callback(vars(unit).pop, "run")
        self._entered = perf_counter_ns()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()
        self._read_launch_times(keep_pending=0)
        self._wall_seconds += (perf_counter_ns() - self._entered) / 1e9

    @property
    def units(self) -> list[UnitProfile]:
        """The units that ran, the slowest first."""
        totals = (later if later.runs else first for first, later in self._totals.values())
        return sorted((unit for unit in totals if unit.runs), key=lambda unit: -self._seconds(unit))

    def table(self) -> str:
        """Return the time, the share and the speed of each unit as text."""
        units = self.units
        busy = sum(map(self._seconds, units))
        total = busy or 1.0
        listed = [u for u in units if u.launches or u.host_seconds >= _SMALLEST_SHARE_LISTED * total]
        clock = "Device" if self._on_device else "Host"
        heading = ["Unit", "Runs", f"{clock} ms", "Share", "ms/run", "GFLOP/s", "GB/s"]
        if self._on_device:
            heading += ["Launches", "Host ms"]
        rows = [heading, *(self._row(unit, total) for unit in listed)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        lines.append(
            f"{'Kernels' if self._on_device else 'Units'} took {busy:,.2f} s of the run's "
            f"{self._wall_seconds:,.2f} s. Each unit's first run is left out."
        )
        if self._on_device:
            lines.append("Host time overlaps device time, and includes waiting for the device.")
        return "\n".join(lines)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the runs of units and kernels in the Trace Event format."""
        tracks = {_HOST: "Host: units"} | ({_DEVICE: "Device: kernels"} if self._on_device else {})
        # An event of the phase "M" names the process or a track, and one of the phase "X" is a bar.
        names = [("process_name", 0, "veles_lite"), *(("thread_name", *track) for track in tracks.items())]
        events: list[dict[str, Any]] = [
            {"ph": "M", "pid": 1, "tid": track, "name": kind, "args": {"name": name}}
            for kind, track, name in names
        ]
        for span in sorted(self._trace, key=lambda span: span.start):
            name = f"{span.unit}: {span.kernel}" if span.kernel else span.unit
            microseconds = {"ts": (span.start - self._time_origin) / 1e3, "dur": span.duration / 1e3}
            events.append(
                {"ph": "X", "pid": 1, "tid": span.track, "name": name, "cat": span.unit, **microseconds}
            )
        document = {"traceEvents": events, "otherData": {"truncated": self._has_dropped_events}}
        with replacing(Path(path).expanduser()) as temporary:
            temporary.write_text(json.dumps(document, separators=(",", ":")), encoding="utf-8")

    def _seconds(self, unit: UnitProfile) -> float:
        return unit.device_seconds if self._on_device else unit.host_seconds

    def _row(self, unit: UnitProfile, total_seconds: float) -> list[str]:
        """Return the table's cells for `unit`. Its speed is in GFLOP/s if it declares flops, else in GB/s."""
        seconds = self._seconds(unit)
        time = share = time_per_run = flop_rate = byte_rate = ""
        if unit.launches or not self._on_device:
            time, share = f"{seconds * 1e3:,.1f}", f"{seconds / total_seconds:.1%}"
            time_per_run = f"{seconds * 1e3 / unit.runs:,.3f}"
        if seconds and unit.flops:
            flop_rate = f"{unit.flops / seconds / 1e9:,.1f}"
        elif seconds and unit.bytes:
            byte_rate = f"{unit.bytes / seconds / 1e9:,.1f}"
        row = [label_text(unit.name), f"{unit.runs:,}", time, share, time_per_run, flop_rate, byte_rate]
        if self._on_device:
            row += [f"{unit.launches:,}", f"{unit.host_seconds * 1e3:,.1f}"]
        return row

    def _timed_run(self, unit: Unit) -> Callable[[], None]:
        """Return the unit's ``run``, wrapped so that it adds to the unit's totals."""
        first, later = self._totals.setdefault(unit, (UnitProfile(unit.name), UnitProfile(unit.name)))
        run, work = unit.run, getattr(unit, "work", lambda: (0, 0))

        def timed() -> None:
            totals = later if first.runs else first
            caller, self._running = self._running, totals  # One unit may run another.
            start = perf_counter_ns()
            try:
                run()
            finally:
                duration, self._running = perf_counter_ns() - start, caller
            flops, bytes_moved = work()
            totals.runs += 1
            totals.host_seconds += duration / 1e9
            totals.flops += flops
            totals.bytes += bytes_moved
            self._add_to_trace(_Span(_HOST, unit.name, "", start, duration))
            self._read_launch_times(keep_pending=_EVENTS_IN_FLIGHT)

        return timed

    def _launch_listener(self, previous: _LaunchListener | None) -> _LaunchListener:
        """Return a listener that records each launch, and then calls the device's `previous` listener."""

        def on_launch(kernel: Kernel, event: Any) -> None:
            if self._running is not None:
                self._tick_nanoseconds = kernel.device.tick_nanoseconds
                self._pending.append(_Launch(self._running, kernel.name, event, perf_counter_ns()))
            if previous is not None:
                previous(kernel, event)

        return on_launch

    def _read_launch_times(self, keep_pending: int) -> None:
        """Read the times of the oldest launches, until only `keep_pending` launches are left."""
        while len(self._pending) > keep_pending:
            totals, kernel, event, queued_at = self._pending.popleft()
            event.wait()
            ticks = event.profile.queued, event.profile.start, event.profile.end
            queued, start, end = (round(self._tick_nanoseconds * count) for count in ticks)
            if self._device_clock_offset is None:  # Both clocks have noted when this launch was queued.
                self._device_clock_offset = queued_at - queued
            totals.launches += 1
            totals.device_seconds += (end - start) / 1e9
            span = _Span(_DEVICE, totals.name, kernel, start + self._device_clock_offset, end - start)
            self._add_to_trace(span, queued_at)

    def _add_to_trace(self, span: _Span, queued_at: int = 0) -> None:
        # A kernel's times are read long after its launch. It is kept if it was queued before the trace was
        # full, so that both tracks end at the same moment.
        if not self._has_dropped_events and len(self._trace) + len(self._pending) >= self._trace_limit:
            self._has_dropped_events, self._full_at = True, perf_counter_ns()
        if not self._has_dropped_events or (span.track == _DEVICE and queued_at <= self._full_at):
            self._trace.append(span)
