"""Text for people: messages, tables and progress bars, on a terminal or in a log."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import escaped, printable

_SECONDS_PER_FRAME = 0.2
_SECONDS_PER_LINE = 10.0


def say(text: object, *, whole: bool = False) -> None:
    """Tell the user something, on stderr. A command to be copied is said `whole`, however long it is."""
    print(escaped(str(text)) if whole else printable(text), file=sys.stderr, flush=True)


def spell_out_what_stdout_lacks() -> None:
    """Have characters beyond its encoding printed as escapes, as Python does on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


class Parser(argparse.ArgumentParser):
    """Answers a mistake in a line or two. Options are not abbreviated, so that new ones break no script."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **kwargs)

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            message += f". {nearest_hint(unknown[1], self._option_string_actions)}"
        say(f"error: {message}\nSee '{self.prog} --help'.")
        raise SystemExit(2)


def at_least(least: int) -> Callable[[str], int]:
    """An argparse type for whole numbers from `least` up."""

    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number, {least} or more, not {text!r}")
        return int(text)

    return convert


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        say(prefix + self.format(record))


@contextlib.contextmanager
def logging_to_stderr(verbosity: str) -> Iterator[None]:
    """Show what the package and its units log."""
    log, handler = logging.getLogger("veles_lite"), _Messages()
    level = log.level
    log.setLevel(verbosity.upper())
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class ProgressBar:
    """Work done, its rate and the time left: a bar on a terminal, else a plain line now and then."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._live: Any = None
        self._on_terminal = sys.stderr.isatty()
        self._interval = _SECONDS_PER_FRAME if self._on_terminal else _SECONDS_PER_LINE
        self.start("", 0)

    def start(self, title: str, total: float, done: float = 0) -> None:
        """Begin a stretch of work, of which `done` was done earlier."""
        self._title, self._total, self._done_before = title, total, done
        self._started = time.monotonic()
        self._due = self._started + self._interval

    def update(self, done: float, more_to_come: float = 0) -> None:
        """Cheap enough for every step. The time left counts `more_to_come` after this stretch."""
        now = time.monotonic()
        if now < self._due or done <= self._done_before:
            return
        self._due = now + self._interval
        rate = (done - self._done_before) / (now - self._started)
        share = min(done / self._total, 1) if self._total else 0
        left = _clock(max(self._total - done + more_to_come, 0) / rate)
        figures = f"{share:4.0%}  {rate:,.{0 if rate >= 100 else 1}f} {self._unit}/s  {left} left"
        if self._on_terminal:
            self._draw(share, figures)
        else:
            say(f"{self._title}  {figures}")

    def close(self) -> None:
        """Take the bar off the terminal. The next `update` draws it again."""
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _draw(self, share: float, figures: str) -> None:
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
        line.add_row(Text(printable(self._title)), Bar(total=1, completed=share, width=24), Text(figures))
        self._live.update(line, refresh=True)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
