"""Writes a workflow's graph in the DOT language, and has Graphviz draw that."""

from __future__ import annotations

import html
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from veles_lite.drawing.outline import GateLabels, data_sources, fill_colour, label_text
from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.support.files import replacing
from veles_lite.units import Unit
from veles_lite.workflow import Workflow

_TEXT_SUFFIXES = (".dot", ".gv")
_IMAGE_SUFFIXES = (".svg", ".png", ".pdf")
#: The colours of control links, linked arrays, other linked values and gates.
_INK, _DATA, _SETTING, _GATE = "#30363d", "#1f6feb", "#aab4c0", "#b42318"
_LEGEND = (
    f'<b>&#8594; runs before</b>     <font color="{_DATA}">&#8674; linked arrays</font>     '
    f'<font color="#7d8896">&#8674; other linked values</font>     <font color="{_GATE}">gates</font>'
)
_MOST_NAMES = 3
#: In a larger graph, long data links are written as text in their units, and are not drawn. Graphviz takes
#: minutes to route so many long edges, and nobody could follow them.
_MAX_UNITS_FOR_ALL_EDGES = 40
#: A data link is long if its units are further apart than this in the running order.
_MAX_EDGE_SPAN = 4


def to_dot(workflow: Workflow, with_data_links: bool, background: str) -> str:
    """Return the graph of `workflow` as DOT text."""
    units, gates = list(workflow.walk()), GateLabels(workflow)
    node_ids = {unit: f"u{number}" for number, unit in enumerate(units)}
    order = {unit: index for index, unit in enumerate(workflow.walk_in_order())}
    notes = {unit: [_small_text(gate, _GATE) for gate in gates.of(unit)] for unit in units}
    edges = []
    for unit in units:
        head = _edge_end(unit, "start_point")
        for source in (source for source in unit.links_from if source in node_ids):
            edges.append(
                _edge(_edge_end(source, "end_point"), head, node_ids, order, "penwidth=1.8, weight=50")
            )
        if not with_data_links:
            continue
        for source, linked in data_sources(unit).items():
            tail = _edge_end(source, "end_point")
            if source in node_ids and (
                len(units) <= _MAX_UNITS_FOR_ALL_EDGES or abs(order[tail] - order[head]) <= _MAX_EDGE_SPAN
            ):
                edges.append(_edge(tail, head, node_ids, order, _data_style(unit, source, linked)))
            else:
                notes[unit].append(_small_text(f"from {source.name}: {', '.join(_first_few(linked))}", _DATA))
    lines = [
        "digraph workflow {",
        f'graph [bgcolor={_quoted(background)}, fontname="Helvetica", fontsize=11, pad=0.2, ranksep=0.22, '
        f"nodesep=0.3, labelloc=t, label=<{_LEGEND}<br/> >];",
        f'node [shape=box, style="rounded,filled", color="{_INK}", fontname="Helvetica", fontsize=12];',
        f'edge [color="{_INK}", fontname="Helvetica", fontsize=9, arrowsize=0.7];',
        *_nodes(workflow, node_ids, notes),
        f"{{ rank=sink; {node_ids[workflow.end_point]}; }}",
    ]
    return "\n".join([*lines, *edges, "}\n"])


def check_destination(path: Path) -> None:
    """Raise `ConfigError` unless a graph can be written in the format that `path` names."""
    suffix = path.suffix.lower()
    if suffix not in _TEXT_SUFFIXES + _IMAGE_SUFFIXES:
        raise ConfigError(f"The graph's file must end in .dot, .svg, .png or .pdf, unlike {path}.")
    if suffix in _IMAGE_SUFFIXES and shutil.which("dot") is None:
        raise ConfigError(
            f"Drawing {path} needs Graphviz. Install it with 'sudo apt install graphviz' or "
            f"'brew install graphviz', or write {path.with_suffix('.dot')}, which needs nothing."
        )
    if path.is_dir():
        raise ConfigError(f"{path} is a folder, so the graph cannot be written there.")


def write(text: str, path: Path) -> None:
    """Write DOT `text` to `path`, as it is or as the image that the suffix names."""
    check_destination(path)
    content, suffix = text.encode(), path.suffix.lower()
    if suffix in _IMAGE_SUFFIXES:
        done = subprocess.run(["dot", f"-T{suffix[1:]}"], input=content, capture_output=True)
        if done.returncode:
            raise ConfigError(f"Graphviz could not draw {path}: {done.stderr.decode(errors='replace')}")
        content = done.stdout
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def _nodes(workflow: Workflow, node_ids: dict[Unit, str], notes: dict[Unit, list[str]]) -> Iterator[str]:
    """Yield the DOT statement of each unit. A nested workflow is a cluster around its own units."""
    for unit in (unit for unit in workflow.units_in_order() if unit in node_ids):
        lines = [f"<b>{_escaped(unit.name)} </b>"]
        if (kind := type(unit).__name__) != unit.name:
            lines.append(_small_text(kind, _INK))
        rows = "".join(f"<tr><td>{line}</td></tr>" for line in lines + notes[unit])
        label = f'<table border="0" cellspacing="0" cellpadding="1">{rows}</table>'
        if isinstance(unit, Workflow):
            yield f'subgraph cluster_{node_ids[unit]} {{ style=rounded; color="{_SETTING}"; label=<{label}>;'
            yield from _nodes(unit, node_ids, notes)
            yield "}"
        else:
            column = "" if unit is workflow.end_point else ", group=main"  # Keeps the loop straight.
            yield f'{node_ids[unit]} [label=<{label}>, fillcolor="{fill_colour(unit)}"{column}];'


def _edge_end(unit: Unit, point: str) -> Unit:
    """Return the unit at which an edge ends: `unit`, or for a nested workflow its start or end `point`."""
    return getattr(unit, point) if isinstance(unit, Workflow) else unit


def _edge(tail: Unit, head: Unit, node_ids: dict[Unit, str], order: dict[Unit, int], style: str) -> str:
    # All edges point down the running order, so that Graphviz ranks the units by it.
    if order[tail] > order[head]:
        return f"{node_ids[head]} -> {node_ids[tail]} [{style}, dir=back];"
    return f"{node_ids[tail]} -> {node_ids[head]} [{style}];"


def _data_style(unit: Unit, source: Unit, linked: list[str]) -> str:
    """Return the DOT attributes of the edge for the data links from `source` to `unit`.

    Only arrays are named on the edge. The many plain values would bury them, and so are only in its tooltip.
    """
    values = (getattr(unit, name, None) for name, link in unit.data_links.items() if link.source is source)
    arrays = [
        text
        for text, value in zip(linked, values, strict=True)
        if isinstance(value, Array) and (value or not unit.is_initialized)
    ]
    style = f"style=dashed, tooltip={_quoted(', '.join(linked))}"
    if not arrays:
        return f'{style}, color="{_SETTING}"'
    label = "<br/>".join(map(_escaped, _first_few(arrays)))
    return f'{style}, color="{_DATA}", fontcolor="{_DATA}", label=< {label}>'


def _first_few(texts: list[str]) -> list[str]:
    left_out = len(texts) - _MOST_NAMES
    return [*texts[:_MOST_NAMES], f"and {left_out} more"] if left_out > 1 else texts


def _small_text(text: str, colour: str) -> str:
    return f'<font point-size="9" color="{colour}">{_escaped(text)}</font>'


def _escaped(text: str) -> str:
    return html.escape(label_text(text), quote=False).replace("\\", "\\\\")


def _quoted(text: str) -> str:
    return '"' + _escaped(text).replace('"', '\\"') + '"'
