"""Telling our classes from users', whose subclasses may compute anything."""

_PACKAGE = __name__.partition(".")[0]


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == _PACKAGE
