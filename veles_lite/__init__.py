"""Neural networks and their training loops as dataflow graphs of units, on OpenCL and NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Sequence
    from os import PathLike

    from veles_lite.backends import Device
    from veles_lite.net import Net
    from veles_lite.prediction import Model
    from veles_lite.workflow import Workflow

#: The package's version.
__version__ = "0.1.0"

__all__ = ["__version__", "import_model", "load_model", "save_model"]


def load_model(
    path: str | PathLike[str] | Workflow | Net | Sequence[Any],
    *,
    device: Device | str | None = None,
    batch_size: int | None = None,
    workflow: str | PathLike[str] | Workflow | None = None,
    input_precision: str | None = None,
) -> Model:
    """Load a trained net, ready to ``predict``.

    `path` is a snapshot, a run's folder, a workflow, a `Net`, an .onnx file or a hub name. A run's folder
    gives its best snapshot, and a workflow its present weights. A list of these, or the folder of an
    ensemble, gives a model that averages its members.

    `device` is a `Device`, ``"numpy"``, ``"ocl"`` or ``"ocl:PLATFORM:DEVICE"``. Any number of samples goes
    through in batches of `batch_size`. That is by default 64, or less for a large net on a CPU; with 1, a
    single sample is answered soonest. A stored net with units or layer types of your own needs its
    `workflow`: the file, or a new instance. `input_precision`, such as ``"fast"``, replaces that setting of
    all layers.
    """
    from veles_lite.prediction import Model
    from veles_lite.runs.models import open_members

    with open_members(path, workflow, input_precision=input_precision) as members:
        return Model(members, device, batch_size)


def import_model(source: Any, example: Any = None) -> Net:
    """Return the `Net` of an .onnx file, a ``torch.nn.Module``, a hub name, a snapshot, a run or a workflow.

    The net comes without preprocessing, which its ``signature`` describes. `example` is a batch for its
    input, or a tuple of batches, in the source's layout. It fixes the sizes that the source leaves open.
    """
    from veles_lite.importing import import_net

    return import_net(source, example)


def save_model(net: Net | Workflow | str | PathLike[str], path: str | PathLike[str]) -> None:
    """Write a net, or that of a workflow or a run, as .safetensors or .onnx, without optimiser state."""
    from veles_lite.export.saving import save

    save(net, path)
