"""Telling our classes from users', whose subclasses may compute anything."""

_PACKAGE = __name__.partition(".")[0]


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == _PACKAGE


def still_holds(cls: type, declaration: str, *methods: str) -> bool:
    """Whether `cls` has a `declaration` that no user's class has outdated by overriding one of `methods`."""
    for base in cls.__mro__:
        if declaration in vars(base):
            return True
        if not is_built_in(base) and any(name in vars(base) for name in methods):
            return False
    return False
