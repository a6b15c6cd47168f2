"""Draws a workflow as SVG: its units in running order, in rows that go right and left in turn.

Training loops are nearly chains, so most links join neighbours. The others run through the gaps between
the rows and a lane of their own in the left margin. A unit's tooltip lists its data links.
"""

from __future__ import annotations

import html
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from veles_lite.drawing.outline import GateLabels, data_sources, fill_colour, label_text
from veles_lite.units import Unit

if TYPE_CHECKING:
    from veles_lite.workflow import Workflow

_COLUMNS = 5
#: In pixels: a box's width, the gaps between boxes, a line of text, and a lane in the margin.
_WIDTH, _GAP_X, _GAP_Y, _LINE, _LANE = 180, 26, 34, 13, 7
_INK, _GATE = "#30363d", "#b42318"
#: How many characters of a name and of a note fit into a box.
_NAME_LENGTH, _NOTE_LENGTH = 24, 33
_MOST_LANES = 12
#: In a larger graph, the middle of each long chain of similar units is folded into one box.
_MAX_UNITS_UNFOLDED = 150
#: This many units at each end of a folded chain keep their own boxes.
_UNITS_AT_CHAIN_END = 4


def to_svg(workflow: Workflow) -> str:
    """Return the graph of `workflow` as an SVG element. A nested workflow is one box."""
    gates = GateLabels(workflow)
    notes = {
        unit: [line for gate in gates.of(unit) for line in textwrap.wrap(gate, _NOTE_LENGTH)]
        for unit in workflow.units_in_order()
    }
    boxes = list(_group_into_boxes(notes))
    height = 40 + _LINE * max(map(len, notes.values()))
    box_indices = {unit: index for index, box in enumerate(boxes) for unit in box}
    links = [
        (box_indices[a], box_indices[box[0]]) for box in boxes for a in box[0].links_from if a in box_indices
    ]
    # A link between boxes that are not neighbours takes a detour around the other boxes.
    detours = [(tail, head) for tail, head in links if head != tail + 1]
    margin = 8 + _LANE * min(len(detours), _MOST_LANES)

    def corner(index: int) -> tuple[int, int]:
        """Return the x and y of the top left corner of a box. Odd rows run from right to left."""
        row, column = divmod(index, _COLUMNS)
        column = _COLUMNS - 1 - column if row % 2 else column
        return margin + column * (_WIDTH + _GAP_X), _GAP_Y // 2 + 6 + row * (height + _GAP_Y)

    parts = []
    for tail, head in (link for link in links if link not in detours):
        (x, y), (to_x, to_y) = corner(tail), corner(head)
        if y != to_y:
            parts.append(_arrow(f"M{x + _WIDTH // 2} {y + height}V{to_y}"))
        else:
            start, end = (x + _WIDTH, to_x) if x < to_x else (x, to_x + _WIDTH)
            parts.append(_arrow(f"M{start} {y + height // 2}H{end}"))
    # Detours that leave or enter one row are staggered by a few pixels, so that they do not hide each other.
    leaving_row: Counter[int] = Counter()
    entering_row: Counter[int] = Counter()
    for number, (tail, head) in enumerate(detours):
        (x, y), (to_x, to_y) = corner(tail), corner(head)
        exit_slot, entry_slot = leaving_row[y] % 3, entering_row[to_y] % 2
        leaving_row[y] += 1
        entering_row[to_y] += 1
        # The path leaves the box downwards. Unless its target is in the next row, it follows a lane in the
        # margin to the gap above that row. It then enters the target from above.
        path = f"M{x + 20 + 8 * exit_slot} {y + height}v{6 + 4 * exit_slot}"
        if to_y != y + height + _GAP_Y:
            path += f"H{margin - _LANE * (1 + number % _MOST_LANES)}V{to_y - 12 - 4 * entry_slot}"
        parts.append(_arrow(f"{path}H{to_x + 48 + 8 * entry_slot}V{to_y}"))
    parts += [_node(box, *corner(index), height, notes[box[0]]) for index, box in enumerate(boxes)]
    width = margin + min(len(boxes), _COLUMNS) * (_WIDTH + _GAP_X) - _GAP_X + 4
    bottom = corner(len(boxes) - 1)[1] + height + _GAP_Y // 2 + 2
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom}" width="{width}" role="img" '
        'aria-label="The graph of the workflow" font-family="system-ui, sans-serif" text-anchor="middle" '
        'style="max-width:100%;background:#fff"><marker id="control-link" viewBox="0 0 8 8" refX="8" '
        f'refY="4" markerWidth="6" markerHeight="6" orient="auto"><path d="M0 0L8 4L0 8z" fill="{_INK}"/>'
        f"</marker>{''.join(parts)}</svg>"
    )


def _group_into_boxes(notes: dict[Unit, list[str]]) -> Iterator[list[Unit]]:
    """Yield the units of each box, in order. Only the box for the middle of a long chain has several."""
    chains: list[list[Unit]] = []
    for unit in notes:
        last = chains[-1][-1] if chains else unit
        follows = last.links_to == [unit] and unit.links_from == [last] and last is not unit
        if follows and (last.view_group, notes[last]) == (unit.view_group, notes[unit]):
            chains[-1].append(unit)
        else:
            chains.append([unit])
    for chain in chains:
        boxes = [[unit] for unit in chain]
        if len(notes) > _MAX_UNITS_UNFOLDED and len(chain) > 3 * _UNITS_AT_CHAIN_END:
            middle = slice(_UNITS_AT_CHAIN_END, -_UNITS_AT_CHAIN_END)
            boxes[middle] = [chain[middle]]
        yield from boxes


def _arrow(path: str) -> str:
    return (
        f'<path d="{path}" fill="none" stroke="{_INK}" stroke-width="1.3" marker-end="url(#control-link)"/>'
    )


def _node(box: list[Unit], x: int, y: int, height: int, notes: list[str]) -> str:
    """Return the SVG of one box, with its texts and its tooltip."""
    unit, name, kind = box[0], box[0].name, type(box[0]).__name__
    tooltip = [repr(unit), *(f"from {u.name}: {', '.join(names)}" for u, names in data_sources(unit).items())]
    if len(box) > 1:
        name, kind = f"{len(box):,} more units", "one after the other"
        tooltip = [
            f"{count:,} {kind}" for kind, count in Counter(type(u).__name__ for u in box).most_common()
        ]
    lines = [
        (_shortened(label_text(name), _NAME_LENGTH), f'font-size="12" font-weight="600" fill="{_INK}"'),
        (_shortened(kind, _NOTE_LENGTH), 'font-size="10" fill="#57606a"'),
        *((note, f'font-size="10" fill="{_GATE}"') for note in notes),
    ]
    top = y + (height - _LINE * len(lines)) // 2 + 10
    texts = "".join(
        f'<text x="{x + _WIDTH // 2}" y="{top + _LINE * row}" {style}>{html.escape(label_text(text))}</text>'
        for row, (text, style) in enumerate(lines)
    )
    title = "\n".join(html.escape(label_text(line)) for line in tooltip)
    return (
        f'<g><title>{title}</title><rect x="{x}" y="{y}" width="{_WIDTH}" height="{height}" rx="7" '
        f'fill="{fill_colour(unit)}" stroke="#8c959f"/>{texts}</g>'
    )


def _shortened(text: str, length: int) -> str:
    """Cut `text` to `length`. Most of its end is kept, since that is where the names of layers differ."""
    return text if len(text) <= length else f"{text[:5]}…{text[6 - length :]}"
