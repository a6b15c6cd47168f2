"""Adds the links and the units that a workflow needs for data-parallel training.

`team.Team` calls `prepare` before the workflow is initialized, and `connect` after that.

- A process's *share* is the part of each minibatch that it computes.
- A `Summand` is an Array to be all-reduced, that is, summed over all processes, and the unit that writes it.
- A `Bucket` is a unit that all-reduces several summands in one message.
- A *series* is a group of consecutive buckets whose all-reduces may be in flight at once.
"""

from __future__ import annotations

from collections import defaultdict

from veles_lite.distributable import IDistributable
from veles_lite.distributed.buckets import Bucket, Summand, fill_buckets
from veles_lite.distributed.replicas import ReplicaCheck, synchronize
from veles_lite.error import GraphError
from veles_lite.loader import Loader
from veles_lite.memory import Array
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
    for added in [unit for unit in workflow.walk() if isinstance(unit, Bucket | ReplicaCheck)]:
        added.leave_workflow()
    loaders = [unit for unit in workflow.walk() if isinstance(unit, Loader)]
    if not loaders:
        raise GraphError(
            f"{workflow} has no Loader to share minibatches out, so every process would do the same work. "
            "Serve the data from a subclass of Loader, or run it without mpiexec."
        )
    for unit in workflow.walk():
        if isinstance(unit, Forward | EvaluatorBase):
            _link_to_share(unit, loaders)
        elif isinstance(unit, GradientDescentBase):
            _require_distributable_loss(unit)


def connect(workflow: Workflow) -> None:
    """Give all processes the same parameters, and add the units that keep them the same.

    Those are the buckets, which sum the gradients, and a `ReplicaCheck`, which compares the parameters.
    """
    synchronize(workflow)  # This copies the parameters of rank 0 to the other processes.
    owners = [unit for unit in (workflow, *workflow.walk()) if isinstance(unit, Workflow)]
    groups = [(owner, summands) for owner in owners for summands in _summands_by_series(owner)]
    _refuse_repeated_sums([summands for _, summands in groups])
    added: list[Bucket] = []
    for owner, summands in groups:
        series: list[Bucket] = []  # Each bucket's constructor appends the bucket to this list.
        for contents in fill_buckets(summands):
            # A bucket runs right after its last writer, or after the bucket that already follows that writer.
            predecessor = contents[-1].writer
            if series and series[-1].summands[-1].writer is predecessor:
                predecessor = series[-1]
            bucket = Bucket(owner, name=f"gradient_sum_{len(added) + 1}", summands=contents, series=series)
            added.append(bucket.insert_after(predecessor))
    for unit in workflow.walk():
        if isinstance(unit, Updater):
            unit.sums_over_peers = False
        elif isinstance(unit, EvaluatorBase):
            _exchange_scores_after_sums(unit, added)
    loader = next(unit for unit in workflow.walk() if isinstance(unit, Loader))
    check = ReplicaCheck(loader.workflow, name="replica_check", outermost=workflow, loader=loader)
    for unit in (*added, check.link_from(loader)):
        unit.initialize()


def _exchange_scores_after_sums(evaluator: EvaluatorBase, buckets: list[Bucket]) -> None:
    """Have the evaluator exchange its scores after the gradients' sums.

    Doing so in its own run would make the device wait between the forward and the backward pass.
    """
    gradient_buckets = [each for each in buckets if isinstance(each.summands[-1].writer, GradientDescentBase)]
    evaluator.fetches_after_backward_ = bool(gradient_buckets)
    if gradient_buckets:
        last_series = gradient_buckets[-1].series
        last_series[-1].evaluators.append(evaluator)


def _summands_by_series(workflow: Workflow) -> list[list[Summand]]:
    """Return the workflow's summands in running order, with one list for each series.

    The sums of a series are complete only at its end. So a series covers just an unbranched chain of the
    backward pass, because any other unit might read the summed Arrays.
    """
    groups: list[list[Summand]] = [[]]
    previous = None
    for unit in workflow.units_in_dependency_order:
        is_chained = previous is not None and previous.links_to == [unit] and unit.links_from == [previous]
        if not (is_chained and _is_backward(unit) and _is_backward(previous)):
            groups.append([])
        if IDistributable.providedBy(unit) and not _applies_own_step(unit):
            unit.verify_interface(IDistributable)
            arrays = unit.arrays_to_sum()  # type: ignore[attr-defined]
            # If several units of a series add to one Array, it is summed once, after the last of them.
            written = {id(array) for array in arrays}
            groups[-1] = [summand for summand in groups[-1] if id(summand.array) not in written]
            groups[-1] += [Summand(unit, array) for array in arrays if array]
        previous = unit
    return [summands for summands in groups if summands]


def _refuse_repeated_sums(groups: list[list[Summand]]) -> None:
    """Raise `GraphError` if two series would sum the same memory.

    If the second writer adds to the first sum, the second sum counts that once for each process. Summing only
    once is no remedy, since the second writer may instead overwrite a sum that other units have to read.
    """
    earlier: dict[Array, list[Summand]] = defaultdict(list)  # The keys are the Arrays that own the memory.
    for summands in groups:
        for writer, array in summands:
            for other in earlier[array.root]:
                if _overlap(array, other.array):
                    raise GraphError(
                        f"{other.writer} and {writer} return the same memory from arrays_to_sum(), so it "
                        "would be summed over the processes twice. Give each unit an Array of its own, or "
                        "return the Array only from the last unit that adds to it."
                    )
        for summand in summands:
            earlier[summand.array.root].append(summand)


def _overlap(a: Array, b: Array) -> bool:
    """Whether two Arrays in the same memory have an element in common."""
    return a.offset < b.offset + b.size and b.offset < a.offset + a.size


def _is_backward(unit: Unit | None) -> bool:
    return isinstance(unit, GradientDescentBase | Add)  # An Add joins the gradients of two branches.


def _applies_own_step(unit: Unit) -> bool:
    """Whether `unit` is a gradient unit that updates its weights, and so sums its gradients itself."""
    return isinstance(unit, GradientDescentBase) and unit.apply_gradient and unit.own_updater is not None


def _link_to_share(unit: Unit, loaders: list[Loader]) -> None:
    """Add the `_SHARE_LINKS` that `unit` lacks. They go to the loader that it reads, or to the only one."""
    unlinked = [name for name in _SHARE_LINKS if hasattr(unit, name) and name not in unit.data_links]
    if not unlinked:
        return
    candidates = [link.source for link in unit.data_links.values() if link.source in loaders] or loaders
    if len(set(candidates)) > 1:
        pairs = ", ".join(repr((name, _SHARE_LINKS[name])) for name in unlinked)
        raise GraphError(
            f"{unit} must know its share of the minibatch, and there are several loaders. "
            f"Call its link_attrs(loader, {pairs})."
        )
    unit.link_attrs(candidates[0], *((name, _SHARE_LINKS[name]) for name in unlinked))


def _require_distributable_loss(unit: GradientDescentBase) -> None:
    """Raise `GraphError` if the gradient comes from a loss that may not know of the other processes.

    A loss that is averaged over one share gives gradients that are too large. They are equally so in all
    processes, so comparing the parameters would not show it.
    """
    link = unit.data_links.get("err_output")
    if link is None or not isinstance(source := link.source, Unit):
        return
    # Only layers and their gradient units have traits. A static one, such as the `Add` that joins two
    # gradients, is taken to pass a gradient on and not to be a loss.
    is_layer = traits_of(source).static
    if not (is_layer or isinstance(source, EvaluatorBase) or IDistributable.providedBy(source)):
        raise GraphError(
            f"{source} writes the err_output of {unit}, and does not say that it is fit for several "
            "processes. Their gradients are summed, so a mean loss must divide by the loader's "
            "total_minibatch_size. Once it does, add TriviallyDistributable to the bases of its class."
        )
