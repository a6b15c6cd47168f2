"""The interface through which units add to a workflow's results."""

# mypy: disable-error-code="no-untyped-def, misc"
from zope.interface import Interface

__all__ = ["IResultProvider"]


class IResultProvider(Interface):
    """A unit with figures for `Workflow.gather_results`."""

    def get_metric_names():
        """The set of names that `get_metric_values` fills."""

    def get_metric_values():
        """A dict of values that JSON can hold."""
