"""The interface through which units add to a workflow's results."""

# mypy: disable-error-code="no-untyped-def, misc"
from zope.interface import Interface

__all__ = ["IResultProvider"]


class IResultProvider(Interface):
    """A unit with figures for `Workflow.gather_results`."""

    def get_metric_names():
        """Return the set of names that `get_metric_values` fills."""

    def get_metric_values():
        """Return the unit's figures as a dict of values that JSON can hold."""
