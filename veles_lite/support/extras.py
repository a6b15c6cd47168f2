"""Imports of optional dependencies."""

import importlib
from types import ModuleType

from veles_lite.error import MissingExtraError
from veles_lite.support.files import PACKAGE


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an error that says how to install the `extra`, which `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        checkout = PACKAGE.parent
        target = checkout if (checkout / "setup.cfg").is_file() else "veles-lite"
        raise MissingExtraError(
            f'{purpose} needs the {extra!r} extra ({error}). Install it with: pip install "{target}[{extra}]"'
        ) from error
