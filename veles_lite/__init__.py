"""Neural networks and their training loops as dataflow graphs of units, on OpenCL and NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from veles_lite.backends import Device
    from veles_lite.prediction import Model
    from veles_lite.workflow import Workflow

#: The package's version.
__version__ = "0.1.0"

__all__ = ["__version__", "load_model"]


def load_model(
    path: str | PathLike[str],
    *,
    device: Device | str | None = None,
    batch_size: int = 64,
    workflow: str | PathLike[str] | Workflow | None = None,
) -> Model:
    """The trained net of a snapshot, or of the best one in a run's folder, ready to ``predict``.

    `device` is a `Device`, ``"numpy"``, ``"ocl"`` or ``"ocl:PLATFORM:DEVICE"``. Any number of samples goes
    through in batches of `batch_size`; 1 answers a single sample soonest. A net that was wired by hand, or
    has layer types that are not defined yet, needs its `workflow`: the file, or a new instance.
    """
    from veles_lite.cli._net_source import opened
    from veles_lite.prediction import Model

    with opened(path, workflow) as (snapshot, built):
        return Model(snapshot, device, batch_size, built)
