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
from typing import Any, Self

from veles_lite.backends import OpenCLDevice
from veles_lite.drawing.outline import legible
from veles_lite.error import ConfigError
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


@dataclasses.dataclass
class UnitProfile:
    """The sums over a unit's runs. `flops` and `bytes` are what its ``work`` method declares."""

    name: str
    runs: int = 0
    launches: int = 0
    device_seconds: float = 0.0
    host_seconds: float = 0.0
    flops: int = 0
    bytes: int = 0


class Profiler:
    """Times the units of an initialized workflow while it is entered with ``with``.

    An OpenCL device must have been made with ``profiling=True``. The sums leave out each unit's first run, in
    which drivers compile. The trace keeps the first `trace_limit` events.
    """

    def __init__(self, workflow: Workflow, *, trace_limit: int = 50_000) -> None:
        self._workflow, self._trace_limit = workflow, trace_limit
        #: For each unit, the sums of its first run and of the later ones.
        self._sums: dict[Unit, tuple[UnitProfile, UnitProfile]] = {}
        self._running: UnitProfile | None = None
        #: For each launch whose times are still to be read: its unit's sums, its kernel, its event, and the
        #: host's time when it was queued.
        self._pending: deque[tuple[UnitProfile, str, Any, int]] = deque()
        #: For each event of the trace: its track, unit, kernel, start and length.
        self._trace: list[tuple[int, str, str, int, int]] = []
        self._has_dropped_events = self._on_device = False
        self.provenance = perf_counter_ns()
        #: What has to be added to a time of the device's clock to give the host's.
        self._device_to_host: int | None = None
        self._tick: float = 1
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
            device.on_launch = self._listener(device.on_launch)
        for unit in units:
            vars(unit)["run"] = self._timed(unit)
            self._undo.callback(vars(unit).pop, "run")
        self._entered = perf_counter_ns()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()
        self._collect(0)
        self._wall_seconds += (perf_counter_ns() - self._entered) / 1e9

    @property
    def units(self) -> list[UnitProfile]:
        """The units that ran, the slowest first."""
        sums = (later if later.runs else first for first, later in self._sums.values())
        return sorted((unit for unit in sums if unit.runs), key=lambda unit: -self._seconds(unit))

    def table(self) -> str:
        """Return the time, the share and the speed of each unit as text."""
        units = self.units
        busy = sum(map(self._seconds, units))
        total = busy or 1.0
        listed = [u for u in units if u.launches or u.host_seconds >= _SMALLEST_SHARE_LISTED * total]
        clock = "Device" if self._on_device else "Host"
        rows = [["Unit", "Runs", f"{clock} ms", "Share", "ms/run", "GFLOP/s", "GB/s", "Launches", "Host ms"]]
        for unit in listed:
            seconds = self._seconds(unit)
            rate = f"{(unit.flops or unit.bytes) / seconds / 1e9:,.1f}" if seconds else ""
            times = [f"{seconds * 1e3:,.1f}", f"{seconds / total:.1%}", f"{seconds * 1e3 / unit.runs:,.3f}"]
            rows.append(
                [
                    legible(unit.name),
                    f"{unit.runs:,}",
                    *(times if unit.launches or not self._on_device else [""] * 3),
                    rate if unit.flops else "",
                    rate if unit.bytes and not unit.flops else "",
                    f"{unit.launches:,}",
                    f"{unit.host_seconds * 1e3:,.1f}",
                ]
            )
        if not self._on_device:  # NumPy has no launches, and its only clock is the host's.
            rows = [row[:-2] for row in rows]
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
        names = [("process_name", 0, "veles_lite"), *(("thread_name", *track) for track in tracks.items())]
        events: list[dict[str, Any]] = [
            {"ph": "M", "pid": 1, "tid": track, "name": kind, "args": {"name": name}}
            for kind, track, name in names
        ]
        for track, unit, kernel, start, length in sorted(self._trace, key=lambda event: event[3]):
            name = f"{unit}: {kernel}" if kernel else unit
            times = {"ts": (start - self.provenance) / 1e3, "dur": length / 1e3}
            events.append({"ph": "X", "pid": 1, "tid": track, "name": name, "cat": unit, **times})
        document = {"traceEvents": events, "otherData": {"truncated": self._has_dropped_events}}
        with replacing(Path(path).expanduser()) as temporary:
            temporary.write_text(json.dumps(document, separators=(",", ":")), encoding="utf-8")

    def _seconds(self, unit: UnitProfile) -> float:
        return unit.device_seconds if self._on_device else unit.host_seconds

    def _timed(self, unit: Unit) -> Callable[[], None]:
        """Return the unit's ``run``, wrapped so that it adds to the unit's sums."""
        first, later = self._sums.setdefault(unit, (UnitProfile(unit.name), UnitProfile(unit.name)))
        run, work = unit.run, getattr(unit, "work", lambda: (0, 0))

        def timed() -> None:
            outer, sums = self._running, later if first.runs else first
            self._running, start = sums, perf_counter_ns()
            try:
                run()
            finally:
                length, self._running = perf_counter_ns() - start, outer
            flops, moved = work()
            sums.runs += 1
            sums.host_seconds += length / 1e9
            sums.flops += flops
            sums.bytes += moved
            self._add_to_trace(_HOST, unit.name, "", start, length)
            self._collect(_EVENTS_IN_FLIGHT)

        return timed

    def _listener(self, earlier: Callable[[Any, Any], None] | None) -> Callable[[Any, Any], None]:
        def on_launch(kernel: Any, event: Any) -> None:
            if self._running is not None:
                self._tick = kernel.device.tick_nanoseconds
                self._pending.append((self._running, kernel.name, event, perf_counter_ns()))
            if earlier is not None:
                earlier(kernel, event)

        return on_launch

    def _collect(self, leaving: int) -> None:
        """Read the times of the oldest launches, until only `leaving` are pending."""
        while len(self._pending) > leaving:
            sums, kernel, event, queued_at = self._pending.popleft()
            event.wait()
            ticks = event.profile.queued, event.profile.start, event.profile.end
            queued, start, end = (round(self._tick * count) for count in ticks)
            if self._device_to_host is None:
                self._device_to_host = queued_at - queued
            sums.launches += 1
            sums.device_seconds += (end - start) / 1e9
            self._add_to_trace(
                _DEVICE, sums.name, kernel, start + self._device_to_host, end - start, queued_at
            )

    def _add_to_trace(
        self, track: int, unit: str, kernel: str, start: int, length: int, queued_at: int = 0
    ) -> None:
        # Kernels are collected late, so the limit is judged by when they were queued.
        if not self._has_dropped_events and len(self._trace) + len(self._pending) >= self._trace_limit:
            self._has_dropped_events, self._full_at = True, perf_counter_ns()
        if not self._has_dropped_events or (track == _DEVICE and queued_at <= self._full_at):
            self._trace.append((track, unit, kernel, start, length))
