"""Prints messages and progress bars, on a terminal or into a log."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from veles_lite.support.text import escaped, printable

if TYPE_CHECKING:
    from rich.live import Live

#: How often a bar is drawn on a terminal, and how often a line is printed into a log in its place.
_SECONDS_PER_FRAME = 0.2
_SECONDS_PER_LINE = 10.0


def say(text: object, *, in_full: bool = False) -> None:
    """Print `text` on stderr, with control codes escaped.

    Very long lines are shortened. Give `in_full` for a command that the user may want to copy.
    """
    print(escaped(str(text)) if in_full else printable(text), file=sys.stderr, flush=True)


def escape_unencodable_output() -> None:
    """Make stdout print characters that its encoding lacks as escapes, as stderr does."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


class _StderrHandler(logging.Handler):
    """Prints a record of the level INFO as it is, and any other after its level's name."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        say(prefix + self.format(record))


@contextlib.contextmanager
def logging_to_stderr(verbosity: str) -> Iterator[None]:
    """Within the block, print what the package and its units log at the level `verbosity` or above."""
    log, handler = logging.getLogger("veles_lite"), _StderrHandler()
    level = log.level
    log.setLevel(verbosity.upper())
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class ProgressBar:
    """Shows work done, its rate and the time left: as a bar on a terminal, else as a line now and then."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._live: Live | None = None
        self._on_terminal = sys.stderr.isatty()
        self._interval = _SECONDS_PER_FRAME if self._on_terminal else _SECONDS_PER_LINE
        self.start("", 0)

    def start(self, title: str, total: float, done: float = 0) -> None:
        """Begin a phase of `total` units of work, of which `done` were done earlier."""
        self._title, self._total, self._done_before = title, total, done
        self._started = time.monotonic()
        self._next_draw_time = self._started + self._interval

    def update(self, done: float, more_to_come: float = 0) -> None:
        """Show that `done` units are done. This is cheap enough to call at every step.

        The time left includes `more_to_come` units of work after this phase.
        """
        now = time.monotonic()
        if now < self._next_draw_time or done <= self._done_before:
            return
        self._next_draw_time = now + self._interval
        rate = (done - self._done_before) / (now - self._started)
        fraction = min(done / self._total, 1) if self._total else 0
        left = _format_duration(max(self._total - done + more_to_come, 0) / rate)
        decimals = 0 if rate >= 100 else 1
        figures = f"{fraction:4.0%}  {rate:,.{decimals}f} {self._unit}/s  {left} left"
        if self._on_terminal:
            self._draw(fraction, figures)
        else:
            say(f"{self._title}  {figures}")

    def close(self) -> None:
        """Take the bar off the terminal. The next `update` draws it again."""
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _draw(self, fraction: float, figures: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar as Bar
        from rich.table import Table
        from rich.text import Text

        if self._live is None:
            self._live = Live(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._live.start()
        line = Table.grid(padding=(0, 1))
        line.add_row(Text(printable(self._title)), Bar(total=1, completed=fraction, width=24), Text(figures))
        self._live.update(line, refresh=True)


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
