"""The colours and the texts that both drawings of a workflow show."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from veles_lite.mutable import Bool
from veles_lite.support.text import escaped
from veles_lite.units import Unit

if TYPE_CHECKING:
    from veles_lite.workflow import Workflow

#: The colour of a unit's box, by its ``view_group``.
_FILLS = {
    "LOADER": "#c5ecf2",
    "WORKER": "#d9f0b8",
    "EVALUATOR": "#e9d0ee",
    "TRAINER": "#ffd5c2",
    "PLOTTER": "#fdeaa7",
    "SERVICE": "#e8eaed",
}
_GATES = {"gate_block": "blocked", "gate_skip": "skipped", "ignores_gate": "runs on any signal"}
_OPERATORS = {"&": "and", "|": "or", "^": "xor"}
_UNWRITABLE = re.compile("[\t\n\ufffe\uffff]")


def label_text(text: object) -> str:
    """Return `text` with escapes for the characters that XML cannot hold, or that would garble a label."""
    return _UNWRITABLE.sub(lambda found: ascii(found[0])[1:-1], escaped(str(text)))


def fill_colour(unit: Unit) -> str:
    return _FILLS.get(unit.view_group, _FILLS["SERVICE"])


def data_sources(unit: Unit) -> dict[Unit, list[str]]:
    """Return the names of the attributes that `unit` has linked, by the unit that they come from.

    Where the two units name an attribute differently, both names are given, as in ``output → input``.
    """
    sources: dict[Unit, list[str]] = defaultdict(list)
    for name, link in unit.data_links.items():
        if isinstance(link.source, Unit):
            arrow = "↔" if link.two_way else "→"
            sources[link.source].append(name if name == link.name else f"{link.name} {arrow} {name}")
    return sources


class GateLabels:
    """Puts gates into words, such as ``skipped if decision.gd_skip``."""

    def __init__(self, workflow: Workflow) -> None:
        while workflow.workflow is not None:
            workflow = workflow.workflow
        #: The name of each flag that a unit holds in an attribute, by the flag's ``id``.
        self._names: dict[int, str] = {}
        private_names: dict[int, str] = {}
        for unit in (workflow, *workflow.walk()):
            for name, value in vars(unit).items():
                if isinstance(value, Bool) and name not in _GATES:
                    names = private_names if name.startswith("_") else self._names
                    names.setdefault(id(value), f"{unit.name}.{name}")
        self._names = private_names | self._names  # A flag's public name is preferred.
        uses = Counter(id(getattr(unit, gate)) for unit in workflow.walk() for gate in _GATES)
        #: The ``id`` of each flag that is the gate of several units, and so is likely to be set some time.
        self._shared = {flag_id for flag_id, count in uses.items() if count > 1}

    def of(self, unit: Unit) -> list[str]:
        """Return a line for each gate of `unit` that is true now, or may become true."""
        lines = []
        for gate, effect in _GATES.items():
            flag = getattr(unit, gate)
            if id(flag) in self._names or id(flag) in self._shared or flag.source is not None:
                lines.append(f"{effect} if {self._condition(flag, nested=False)}")
            elif flag:
                lines.append(effect)
        return lines

    def _condition(self, flag: Bool | bool, nested: bool = True) -> str:
        if not isinstance(flag, Bool):
            return str(flag)
        if id(flag) in self._names:
            return self._names[id(flag)]
        if flag.expression is None:
            name = getattr(flag.source, "__name__", None)
            return "a flag" if name is None else f"{name}()"
        operator, left, right = flag.expression
        if operator == "^" and right is True:  # This is how a Bool holds its negation.
            return f"not {self._condition(left)}"
        text = f"{self._condition(left)} {_OPERATORS[operator]} {self._condition(right)}"
        return f"({text})" if nested else text
