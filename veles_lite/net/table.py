"""The layer table."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from veles_lite.net.node import Node

if TYPE_CHECKING:
    from veles_lite.net.net import Net

ALIGNMENT = "<<>>"


def parameter_count(node: Node) -> int:
    return sum(map(math.prod, node.parameters.values()))


def table_rows(net: Net) -> list[tuple[str, ...]]:
    rows = [("Layer", "Unit", "Output", "Parameters")]
    for node in net.nodes:
        shape = "?" if node.output is None else " x ".join(map(str, node.output.sample_shape))
        count = f"{parameter_count(node):,}" if node.parameters else ""
        rows.append(
            (
                node.name,
                node.unit_class.__name__,
                shape,
                f"frozen {count}" if count and node.frozen else count,
            )
        )
    return [*rows, ("Total", "", "", f"{sum(map(parameter_count, net.nodes)):,}")]
