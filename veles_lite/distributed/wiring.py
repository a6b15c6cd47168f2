"""Adds the links and the units that a workflow needs for data-parallel training."""

from __future__ import annotations

from veles_lite.distributable import IDistributable
from veles_lite.distributed.buckets import Bucket, Item, fill_buckets
from veles_lite.distributed.replicas import ReplicaCheck, align
from veles_lite.error import GraphError
from veles_lite.loader import Loader
from veles_lite.net.layer import traits_of
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.joins import Add
from veles_lite.znicz.training.evaluator_base import EvaluatorBase
from veles_lite.znicz.updater import Updater

#: The attributes by which a unit knows its share of the minibatch, each with the loader's name for it.
_SHARE_LINKS = {
    "batch_size": "minibatch_size",
    "total_batch_size": "total_minibatch_size",
    "batch_offset": "minibatch_start",
}


def prepare(workflow: Workflow) -> None:
    """Link each layer and evaluator to its share of the minibatch, where a hand-wired workflow has not."""
    # A workflow that is initialized again first loses the units that `connect` has added.
    for earlier in [unit for unit in workflow.walk() if isinstance(unit, Bucket | ReplicaCheck)]:
        for successor in list(earlier.links_to):
            successor.link_from(*earlier.links_from)
        _home(earlier).del_ref(earlier)
    loaders = [unit for unit in workflow.walk() if isinstance(unit, Loader)]
    if not loaders:
        raise GraphError(
            f"{workflow} has no Loader to share minibatches out, so every process would do the same work. "
            "Serve the data from a subclass of Loader, or run it without mpiexec."
        )
    for unit in workflow.walk():
        if isinstance(unit, Forward | EvaluatorBase):
            _link_share(unit, loaders)
        elif isinstance(unit, GradientDescentBase):
            _require_known_loss(unit)


def connect(workflow: Workflow) -> None:
    """Add the units that sum gradients and compare parameters to an initialized workflow."""
    align(workflow)
    added: list[Bucket] = []
    for home in [unit for unit in (workflow, *workflow.walk()) if isinstance(unit, Workflow)]:
        for items in _series_of(home):
            series: list[Bucket] = []
            for contents in fill_buckets(items):
                writer = contents[-1][0]
                place = series[-1] if series and series[-1].items[-1][0] is writer else writer
                bucket = Bucket(home, name=f"gradient_sum_{len(added) + 1}", items=contents, series=series)
                added.append(bucket.insert_after(place))
    for unit in workflow.walk():
        if isinstance(unit, Updater):
            unit.sums_over_peers = False
        elif isinstance(unit, EvaluatorBase):
            _fetch_with_gradients(unit, added)
    loader = next(unit for unit in workflow.walk() if isinstance(unit, Loader))
    check = ReplicaCheck(loader.workflow, name="replica_check", whole=workflow, loader=loader)
    for unit in (*added, check.link_from(loader)):
        unit.initialize()


def _fetch_with_gradients(evaluator: EvaluatorBase, buckets: list[Bucket]) -> None:
    """Have the evaluator exchange its scores after the gradients' sums.

    Doing so in its own run would make the device wait between the forward and the backward pass.
    """
    sums = [bucket for bucket in buckets if isinstance(bucket.items[-1][0], GradientDescentBase)]
    evaluator.fetches_after_backward_ = bool(sums)
    if sums:
        sums[-1].series[-1].evaluators.append(evaluator)


def _series_of(workflow: Workflow) -> list[list[Item]]:
    """Return the arrays to be summed, in running order, as series whose sums may overlap.

    A series ends before any unit that might read its sums.
    """
    found: list[list[Item]] = [[]]
    previous = None
    for unit in workflow.units_in_dependency_order:
        follows = previous is not None and previous.links_to == [unit] and unit.links_from == [previous]
        if not (follows and _is_backward(unit) and _is_backward(previous)):
            found.append([])
        if IDistributable.providedBy(unit) and not _applies_own_step(unit):
            unit.verify_interface(IDistributable)
            arrays = unit.arrays_to_sum()  # type: ignore[attr-defined]
            again = {id(array) for array in arrays}  # An Array that several units add to is summed once.
            found[-1] = [item for item in found[-1] if id(item[1]) not in again]
            found[-1] += [(unit, array) for array in arrays if array]
        previous = unit
    return list(filter(None, found))


def _is_backward(unit: Unit | None) -> bool:
    return isinstance(unit, GradientDescentBase | Add)


def _applies_own_step(unit: Unit) -> bool:
    """Whether `unit` is a gradient unit that updates its weights, and so sums its gradients itself."""
    return isinstance(unit, GradientDescentBase) and unit.apply_gradient and unit.own_updater is not None


def _link_share(unit: Unit, loaders: list[Loader]) -> None:
    unlinked = [name for name in _SHARE_LINKS if hasattr(unit, name) and name not in unit.data_links]
    if not unlinked:
        return
    named = [link.source for link in unit.data_links.values() if link.source in loaders] or loaders
    if len(set(named)) > 1:
        pairs = ", ".join(repr((name, _SHARE_LINKS[name])) for name in unlinked)
        raise GraphError(
            f"{unit} must know its share of the minibatch, and there are several loaders. "
            f"Call its link_attrs(loader, {pairs})."
        )
    unit.link_attrs(named[0], *((name, _SHARE_LINKS[name]) for name in unlinked))


def _require_known_loss(unit: GradientDescentBase) -> None:
    """Raise `GraphError` if the gradient comes from a loss that may not know of the other processes.

    A loss that is averaged over one share gives gradients that are too large. They are equally so in all
    processes, so comparing the parameters would not show it.
    """
    source = link.source if (link := unit.data_links.get("err_output")) else None
    if isinstance(source, Unit) and not (
        traits_of(source).static or isinstance(source, EvaluatorBase) or IDistributable.providedBy(source)
    ):
        raise GraphError(
            f"{source} writes the err_output of {unit}, and does not say that it is fit for several "
            "processes. Their gradients are summed, so a mean loss must divide by the loader's "
            "total_minibatch_size. Once it does, add TriviallyDistributable to the bases of its class."
        )


def _home(unit: Unit) -> Workflow:
    assert unit.workflow is not None
    return unit.workflow
