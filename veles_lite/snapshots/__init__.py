"""Snapshots, which hold the whole state of a run in one file of plain data: writing them, and resuming."""

from veles_lite.snapshots.capture import save_snapshot
from veles_lite.snapshots.container import SnapshotError
from veles_lite.snapshots.restore import resume
from veles_lite.snapshots.snapshotter import Snapshotter

__all__ = ["SnapshotError", "Snapshotter", "resume", "save_snapshot"]
