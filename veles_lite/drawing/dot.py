"""Writes a workflow's graph in the DOT language, and has Graphviz draw that."""

from __future__ import annotations

import html
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from veles_lite.drawing.outline import Gates, data_sources, fill_of, legible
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
#: In a graph of more units than the first number, a data link is an edge only if its units are at most the
#: second number apart. The others are written in their units, since Graphviz takes minutes to route so many
#: long edges, and nobody could follow them.
_SMALL_GRAPH, _NEAR = 40, 4


def to_dot(workflow: Workflow, with_data_links: bool, background: str) -> str:
    """Return the graph of `workflow` as DOT text."""
    units, gates = list(workflow.walk()), Gates(workflow)
    names = {unit: f"u{number}" for number, unit in enumerate(units)}
    order = {unit: place for place, unit in enumerate(workflow.walk_in_order())}
    notes = {unit: [_small(gate, _GATE) for gate in gates.of(unit)] for unit in units}
    edges = []
    for unit in units:
        head = _end(unit, "start_point")
        for source in (source for source in unit.links_from if source in names):
            edges.append(_edge(_end(source, "end_point"), head, names, order, "penwidth=1.8, weight=50"))
        for source, linked in data_sources(unit).items() if with_data_links else ():
            tail = _end(source, "end_point")
            if source in names and (len(units) <= _SMALL_GRAPH or abs(order[tail] - order[head]) <= _NEAR):
                edges.append(_edge(tail, head, names, order, _data_style(unit, source, linked)))
            else:
                notes[unit].append(_small(f"from {source.name}: {', '.join(_first_few(linked))}", _DATA))
    lines = [
        "digraph workflow {",
        f'graph [bgcolor={_quoted(background)}, fontname="Helvetica", fontsize=11, pad=0.2, ranksep=0.22, '
        f"nodesep=0.3, labelloc=t, label=<{_LEGEND}<br/> >];",
        f'node [shape=box, style="rounded,filled", color="{_INK}", fontname="Helvetica", fontsize=12];',
        f'edge [color="{_INK}", fontname="Helvetica", fontsize=9, arrowsize=0.7];',
        *_nodes(workflow, names, notes),
        f"{{ rank=sink; {names[workflow.end_point]}; }}",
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


def _nodes(workflow: Workflow, names: dict[Unit, str], notes: dict[Unit, list[str]]) -> Iterator[str]:
    """Yield the DOT statement of each unit. A nested workflow is a cluster around its own units."""
    for unit in (unit for unit in workflow.units_in_order() if unit in names):
        lines = [f"<b>{_escaped(unit.name)} </b>"]
        if (kind := type(unit).__name__) != unit.name:
            lines.append(_small(kind, _INK))
        rows = "".join(f"<tr><td>{line}</td></tr>" for line in lines + notes[unit])
        label = f'<table border="0" cellspacing="0" cellpadding="1">{rows}</table>'
        if isinstance(unit, Workflow):
            yield f'subgraph cluster_{names[unit]} {{ style=rounded; color="{_SETTING}"; label=<{label}>;'
            yield from _nodes(unit, names, notes)
            yield "}"
        else:
            column = "" if unit is workflow.end_point else ", group=main"  # Keeps the loop straight.
            yield f'{names[unit]} [label=<{label}>, fillcolor="{fill_of(unit)}"{column}];'


def _end(unit: Unit, point: str) -> Unit:
    """Return the unit at which an edge ends: `unit`, or for a nested workflow its start or end `point`."""
    return getattr(unit, point) if isinstance(unit, Workflow) else unit


def _edge(tail: Unit, head: Unit, names: dict[Unit, str], order: dict[Unit, int], style: str) -> str:
    # All edges point down the running order, so that Graphviz ranks the units by it.
    if order[tail] > order[head]:
        return f"{names[head]} -> {names[tail]} [{style}, dir=back];"
    return f"{names[tail]} -> {names[head]} [{style}];"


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


def _first_few(names: list[str]) -> list[str]:
    left_out = len(names) - _MOST_NAMES
    return [*names[:_MOST_NAMES], f"and {left_out} more"] if left_out > 1 else names


def _small(text: str, colour: str) -> str:
    return f'<font point-size="9" color="{colour}">{_escaped(text)}</font>'


def _escaped(text: str) -> str:
    return html.escape(legible(text), quote=False).replace("\\", "\\\\")


def _quoted(text: str) -> str:
    return '"' + _escaped(text).replace('"', '\\"') + '"'
