"""``veles-lite pack``."""

import argparse
import contextlib
import logging
import re
import shlex

from veles_lite.cli._terminal import ProgressBar, at_least

HELP = "Decode and resize a data set once, into a form that streams from disk."

_log = logging.getLogger("veles_lite")


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:[xX](\d+))?", text)):
        raise argparse.ArgumentTypeError(f"must be like 64 or 48x64, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="any data that --data takes")
    parser.add_argument("destination", metavar="DEST", help="a new folder, to be given to --data afterwards")
    parser.add_argument("--threads", type=at_least(1), metavar="N", help="default: one for each core")
    add = parser.add_argument_group("images").add_argument
    add(
        "--size",
        dest="image_size",
        type=_size,
        metavar="N|HEIGHTxWIDTH",
        help="default: 64, unless all images have one size of at most 128",
    )
    add("--channels", type=int, choices=(1, 3, 4), help="default: 3, or 1 if all images are grey")
    add("--resize", choices=("crop", "stretch"), help="how to reach another aspect ratio (default: crop)")
    add("--skip-corrupt", action="store_true", help="leave unreadable images out, and count them")
    add = parser.add_argument_group("tables").add_argument
    add("--label-column", metavar="NAME", help="default: the last column")
    for name, effect in (("categorical", "make one-hot"), ("ignore", "leave out")):
        add(
            f"--{name}-column",
            dest=f"{name}_columns",
            action="append",
            metavar="NAME",
            help=f"a column to {effect}; may be repeated",
        )
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, where it is in doubt")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--encoding", metavar="NAME", help="default: UTF-8, UTF-16 or Windows-1252, as found")


def run(arguments: argparse.Namespace) -> int:
    from veles_lite.loader import CLASS_NAME, pack

    options = {name: value for name, value in vars(arguments).items() if name != "verbosity"}
    bar, has_begun = ProgressBar("samples"), False

    def show(done: int, total: int) -> None:
        nonlocal has_begun
        if not has_begun:
            bar.start("Packing", total, done)
            has_begun = True
        bar.update(done)

    with contextlib.closing(bar):
        summary = pack(progress=show if _log.isEnabledFor(logging.INFO) else None, **options)
    for note in summary.notes:
        _log.warning("%s", note)
    counts = [f"{n:,} {name}" for name, n in zip(CLASS_NAME, summary.class_lengths, strict=True) if n]
    _log.info(
        "Packed %s samples of %s. Train on them with: --data %s",
        ", ".join(reversed(counts)),
        "x".join(map(str, summary.sample_shape)),
        shlex.quote(arguments.destination),
    )
    return 0
