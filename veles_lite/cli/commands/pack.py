"""``veles-lite pack``, which decodes a data set once, for streaming."""

import argparse
import contextlib
import logging

from veles_lite.cli.arguments import add_reading_arguments, at_least, reading_settings
from veles_lite.cli.terminal import ProgressBar
from veles_lite.support.text import for_shell

HELP = "Decode and resize a data set once, into a form that streams from disk."
READS_DATA = True

_log = logging.getLogger("veles_lite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="any data that --data takes")
    parser.add_argument("destination", metavar="DEST", help="a new folder, to be given to --data afterwards")
    parser.add_argument("--threads", type=at_least(1), metavar="N", help="default: one for each core")
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from veles_lite.loader import CLASS_NAME, pack

    options = {"threads": arguments.threads, **reading_settings(arguments)}
    bar, has_begun = ProgressBar("samples"), False

    def show_progress(done: int, total: int) -> None:
        nonlocal has_begun
        if not has_begun:
            bar.start("Packing", total, done)
            has_begun = True
        bar.update(done)

    with contextlib.closing(bar):
        summary = pack(
            arguments.source,
            arguments.destination,
            progress=show_progress if _log.isEnabledFor(logging.INFO) else None,
            **options,
        )
    for note in summary.notes:
        _log.warning("%s", note)
    for fact in summary.facts:
        _log.info("%s", fact)
    # These are in the order test, validation, training, and are printed in reverse.
    counts = [f"{n:,} {name}" for name, n in zip(CLASS_NAME, summary.class_lengths, strict=True) if n]
    _log.info(
        "Packed %s samples of %s. Train on them with: --data %s",
        ", ".join(reversed(counts)),
        "x".join(map(str, summary.sample_shape)),
        for_shell(arguments.destination),
    )
    return 0
