"""Words the advice in error messages to suit how the package was called: from Python, a command or a URL.

An error or a warning names what to change, and the interface in use spells it::

    raise LoaderError(f"... {remedy('If it is, set {}.', keyword('label_column', 'price'))}")

A caller in Python sees ``label_column='price'``, a run shows ``root.mine.label_column=price``, and
``inspect`` shows ``--label-column price``. An interface that has no such setting leaves the sentence out.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import threading
import urllib.parse
from collections.abc import Iterator, Mapping


@dataclasses.dataclass(frozen=True)
class Term:
    """A setting by its Python keyword, or a piece of Python code. `value` is ``...`` if any will do."""

    name: str
    value: object = ...
    is_code: bool = False


def keyword(name: str, value: object = ...) -> Term:
    """Name a setting by its Python keyword, with the value to give it if that is known."""
    return Term(name, value)


def code(text: str) -> Term:
    """Name something that only a caller who writes Python can do, such as ``net.with_new_head()``."""
    return Term(text, is_code=True)


def remedy(sentence: str, *terms: Term, otherwise: str = "") -> str:
    """Fill each ``{}`` of `sentence` with a term, or return `otherwise` if the caller lacks one of them.

    Users' text belongs in the terms, since braces in `sentence` are taken for placeholders.
    """
    interface = _current.get(None) or _main_thread_interfaces[-1]
    words = [interface.spell(term) for term in terms]
    return otherwise if None in words else sentence.format(*words)


class Interface:
    """A way of calling the package. This one is Python, which takes every keyword and all code."""

    def spell(self, term: Term) -> str | None:
        """Return what the caller has to write for `term`, or None if there is no way to give it."""
        return term.name if term.value is ... else f"{term.name}={term.value!r}"

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Spell remedies in this way within the block. Worker threads follow the main thread."""
        with contextlib.ExitStack() as undo:
            undo.callback(_current.reset, _current.set(self))
            if threading.current_thread() is threading.main_thread():
                _main_thread_interfaces.append(self)
                undo.callback(_main_thread_interfaces.remove, self)
            yield


class Parameters(Interface):
    """A Python object that takes only some settings, such as an estimator.

    `names` maps the keyword of each of those settings to the object's name for it.
    """

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def spell(self, term: Term) -> str | None:
        if term.is_code:
            return term.name
        if term.name not in self._names:
            return None
        return super().spell(Term(self._names[term.name], term.value))


class Query(Parameters):
    """The query of a URL. `names` maps the keyword of each setting that it takes to the query's key."""

    def spell(self, term: Term) -> str | None:
        if term.is_code or term.name not in self._names:
            return None
        value = "" if term.value is ... else term.value
        if isinstance(value, bool):
            value = str(value).lower()
        return f"?{urllib.parse.urlencode({self._names[term.name]: value}, doseq=True)}"


_current: contextvars.ContextVar[Interface] = contextvars.ContextVar("interface")
#: The stack of the main thread's interfaces, for worker threads, which do not inherit its context.
_main_thread_interfaces = [Interface()]
