"""Names for the layers, taken from the source's modules where the exporter has noted those."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

#: A metadata key with a value such as ``['', 'layer1', 'layer1.0', 'layer1.0.conv1', 'conv2d_1']``.
_NAME_SCOPES = "pkg.torch.onnx.name_scopes"
#: A metadata key with a value such as ``%linear : [...] = call_function[...](args = (%x, %p_fc_weight))``.
_FX_NODE = "pkg.torch.onnx.fx_node"


class Origin(NamedTuple):
    """What the exporter has noted about where in the source a node comes from."""

    module: str = ""
    #: The call in PyTorch's program, such as ``linear_2``, and the calls and tensors that it read.
    call: str = ""
    arguments: frozenset[str] = frozenset()

    @property
    def parameters(self) -> frozenset[str]:
        """The arguments that are parameters, whose names ``torch.export`` begins with ``p_``."""
        return frozenset(name for name in self.arguments if name.startswith("p_"))


def scopes_of(nodes: Sequence[Any], producer: str) -> list[str]:
    """Return a name for each node: its module's, with the operator added if that module has children."""
    modules = [_module_of(node, producer) for node in nodes]
    parents = {each[: dot.start()] for each in set(modules) for dot in re.finditer(r"\.", each[:1000])}
    return [
        f"{module}.{node.op_type}" if module in parents else module or node.name or node.op_type
        for node, module in zip(nodes, modules, strict=True)
    ]


def origin_of(node: Any, producer: str) -> Origin:
    note = next((str(entry.value) for entry in node.metadata_props if entry.key == _FX_NODE), "")
    call, *arguments = re.findall(r"%(\w+)", note) or [""]
    return Origin(_module_of(node, producer), call, frozenset(arguments))


def _module_of(node: Any, producer: str) -> str:
    """Return the path of the source's module that made `node`, or "" if the file does not tell."""
    for entry in node.metadata_props:
        if entry.key == _NAME_SCOPES:
            names = re.findall(r"'([^']*)'", str(entry.value))
            return names[-2] if len(names) > 1 else ""  # The last name is that of the call.
    if producer == "veles_lite":
        return node.name.rpartition("/")[0]
    if not node.name.startswith("/"):
        return ""
    # TorchScript's exporter repeats the name of a list: /layer1/layer1.0/conv1/Conv.
    parts = itertools.pairwise([*node.name.split("/")[1:-1], ""])
    return ".".join(part for part, following in parts if not following.startswith(f"{part}."))
