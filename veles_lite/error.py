"""The exceptions that veles_lite raises."""

__all__ = [
    "BadFormatError",
    "Bug",
    "ConfigError",
    "DeviceError",
    "DeviceNotFoundError",
    "GraphError",
    "KernelBuildError",
    "LoaderError",
    "MissingAttributeError",
    "MissingExtraError",
    "UnknownKeywordError",
    "UserError",
    "VelesException",
]


class VelesException(Exception):
    """Base of every error of veles_lite."""


class Bug(VelesException):
    """A state that correct code cannot reach."""


class UserError(VelesException):
    """A mistake that the user can fix. The command line prints it without a traceback, and exits with 2."""


class BadFormatError(UserError, ValueError):
    """A shape, type or file is not what it has to be."""


class ConfigError(UserError, ValueError):
    """A setting is unknown or has an impossible value."""


class UnknownKeywordError(ConfigError, TypeError):
    """A unit was given a keyword that it does not take."""


class MissingAttributeError(UserError, AttributeError):
    """An attribute that a unit demands or links to is not there."""


class GraphError(UserError):
    """The links between units leave the workflow unable to go on."""


class LoaderError(UserError):
    """Data cannot be loaded."""

    def __str__(self) -> str:
        """Return the message without the space that is left where a closing `remedy` was empty."""
        return super().__str__().rstrip()


class DeviceError(UserError):
    """The device cannot do what was asked of it."""


class DeviceNotFoundError(DeviceError):
    """No working device matches the request."""


class KernelBuildError(DeviceError):
    """A kernel file is missing or does not compile."""


class MissingExtraError(UserError, ImportError):
    """An optional dependency is not installed."""
