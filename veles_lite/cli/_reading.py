"""The options that say how to read data, for the commands that have no workflow file to hold them."""

import argparse
import dataclasses
import re
from typing import Any


def add_dialect_arguments(parser: argparse.ArgumentParser) -> Any:
    """What ends a doubt about any table. Returns their group."""
    group = parser.add_argument_group("tables")
    add = group.add_argument
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, where it is in doubt")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--encoding", metavar="NAME", help="default: UTF-8, UTF-16 or Windows-1252, as found")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, where day and month are in doubt")
    return group


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    add(
        "--splits",
        type=_splits,
        metavar="train=A,test=B|none",
        help="the folders that are splits, if in doubt",
    )
    add("--value-range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="black and white of deep images")
    add("--ignore-label", type=_void, metavar="VALUE|R,G,B|none", help="the unlabelled pixels of masks")
    add = parser.add_argument_group("arrays").add_argument
    add(
        "--layout", choices=("NHWC", "NCHW", "NTC", "NCT", "NT"), help="the axes of images, signals or tokens"
    )
    add("--steps", type=int, metavar="N", help="pad sequences to so many steps (default: the longest)")
    add = add_dialect_arguments(parser).add_argument
    add("--label-column", action="append", metavar="NAME", help="default: the last column; may be repeated")
    add("--weight-column", metavar="NAME", help="how much each row counts in the loss")
    for name, effect in (
        ("categorical", "make one-hot"),
        ("numeric", "use as numbers"),
        ("ignore", "leave out"),
    ):
        add(
            f"--{name}-column",
            dest=f"{name}_columns",
            action="append",
            metavar="NAME",
            help=f"a column to {effect}; may be repeated",
        )


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The loader's reading settings among `arguments`."""
    from veles_lite.loader.formats.options import Options

    names = (field.name for field in dataclasses.fields(Options))
    return {name: getattr(arguments, name) for name in names if hasattr(arguments, name)}


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:[xX](\d+))?", text)):
        raise argparse.ArgumentTypeError(f"must be like 64 or 48x64, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _void(text: str) -> Any:
    if text.lower() in ("none", "false"):
        return False
    if not re.fullmatch(r"\d+(,\d+,\d+)?", text):
        raise argparse.ArgumentTypeError(f"must be like 255, 224,224,192 or none, not {text!r}")
    return [int(part) for part in text.split(",")] if "," in text else int(text)


def _splits(text: str) -> dict[str, str] | bool:
    pairs = (pair.partition("=") for pair in text.split(","))
    return text.lower() not in ("none", "false") and {part: name for part, _, name in pairs}
