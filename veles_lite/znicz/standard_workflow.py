"""The workflow that builds and trains a `Net`, or the net of a list of layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.backends import Device, device_from
from veles_lite.error import BadFormatError, ConfigError, GraphError, LoaderError, MissingAttributeError
from veles_lite.loader import TEST, loader_class
from veles_lite.loader.formats.options import IMPLIED
from veles_lite.net import Net
from veles_lite.net.autodiff import differentiate
from veles_lite.net.layer_list import INPUT, as_dict, node_of, resolve_layers
from veles_lite.net.lowering import GradientUnits, Plan, link_in_turn, make_forwards
from veles_lite.net.plan import Plan as StepPlan
from veles_lite.net.state import give_state, offer_state
from veles_lite.plumbing import Repeater
from veles_lite.settings import keywords_of
from veles_lite.support.ranges import require_number
from veles_lite.support.remedies import remedy, setting
from veles_lite.tasks import task_named
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.best_weights import BestWeights, Tester
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.evaluator import EvaluatorSoftmax, Score
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.lr_adjust import LearningRateAdjust
from veles_lite.znicz.moving_average import MovingAverage
from veles_lite.znicz.training import objective, signatures
from veles_lite.znicz.training.checks import (
    check_gd_config,
    check_sample_shape,
    check_samples,
    check_softmax,
    layers_to_train,
)
from veles_lite.znicz.training.freezing import Sparing
from veles_lite.znicz.training.live_net import net_of
from veles_lite.znicz.training.memory_policy import MemoryPolicy
from veles_lite.znicz.training.signatures import (
    as_trained,
    have_same_layers,
    stored_net_for,
    with_stored_inputs,
)
from veles_lite.znicz.updater import Updater

__all__ = ["StandardWorkflow"]

_U = TypeVar("_U", bound=Unit)
_BATCH = (("batch_size", "minibatch_size"), ("total_batch_size", "total_minibatch_size"), "training")


class _PresentNet:
    """Unlike a property, this leaves a subclass free to have an attribute of the name."""

    def __get__(self, workflow: Any, owner: type) -> Net:
        if workflow is None:
            return self  # type: ignore[return-value]
        if (net := net_of(workflow, with_state=True)) is None:
            raise MissingAttributeError(f"{workflow} has no net yet: initialize it first.")
        return as_trained(objective.without_softmax(net), getattr(workflow.loader, "preprocessing", None))


class StandardWorkflow(AcceleratedWorkflow):
    """Trains the net that `layers` describes on the data of a loader, then scores the test set.

    `layers` is a list of layers or a `Net`, or a function that makes one from the initialized loader. Each
    ``*_config`` holds the keywords of one unit; `gd_config` holds those of every gradient unit.
    `loss_function` is a name, ``{"formula": ...}`` or an evaluator class.
    `moving_average` is the decay of an average of the weights, which is then what is validated and kept.
    `frozen_epochs` holds back all layers before the head, or those that it names, for so many epochs.
    `feature_cache_mb` limits the memory in which the output of a frozen front is kept for each sample.
    `keep` is ``"all"`` outputs and errors, as for a list by default, or those ``"needed"``, as for a `Net`;
    or those and the ones of a list of layers.
    """

    #: A copy of the net, with its present settings and weights.
    net = _PresentNet()

    def __init__(
        self,
        workflow: Workflow | None = None,
        *,
        layers: Sequence[Any] | Net | Callable[[Any], Sequence[Any] | Net],
        loader_name: str = "file",
        loader_config: Any = None,
        loader_factory: Callable[[Workflow], Any] | None = None,
        loss_function: str | Mapping[str, Any] | type | None = None,
        gd_config: Any = None,
        evaluator_config: Any = None,
        decision_config: Any = None,
        updater_config: Any = None,
        lr_adjuster_config: Any = None,
        frozen_epochs: float | Mapping[str, float] = 0,
        feature_cache_mb: float | None = None,
        keep: str | Sequence[str] | None = None,
        moving_average: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.memory_policy = MemoryPolicy(keep)
        self._make_layers = layers if callable(layers) else None
        #: The layers in full and in running order, as JSON can hold them.
        self.layers: list[dict[str, Any]] = []
        #: The net that was given, if it was one, and whether the units have had its state.
        self._given_net: Net | None = None
        self._has_given_state = False
        if feature_cache_mb is not None:
            require_number("the workflow", "feature_cache_mb", feature_cache_mb)
        self._sparing = Sparing(frozen_epochs, feature_cache_mb)
        if not callable(layers):
            self._take_layers(layers)
        self.gd_config = as_dict(gd_config, "gd_config")
        loader_config = as_dict(loader_config, "loader_config")
        evaluator_config = as_dict(evaluator_config, "evaluator_config")
        decision_config = as_dict(decision_config, "decision_config")
        self._chooses_criterion = decision_config.get("best_by") is None
        if self._chooses_criterion:
            decision_config.pop("best_by", None)
        targets = loader_config.get("targets")
        self.loss_function: Any = loss_function or objective.likely_loss(
            targets, self._given_net, self.layers
        )
        if not isinstance(self.loss_function, str | type):
            self.loss_function = as_dict(self.loss_function, "A loss_function that is no name or class")
        evaluator_class, of_loss = objective.evaluator_of(self.loss_function)
        if targets is not None and self.loss_function == (task := task_named(targets)).LOSS:
            of_loss |= task.LOSS_SETTINGS

        def make(cls: Callable[..., _U], name: str, config: Any) -> _U:
            return cls(self, **{"name": name} | as_dict(config, f"{name}_config"))

        self.repeater = Repeater(self, name="repeater")
        self.loader: Any
        if loader_factory is None:
            cls = loader_class(loader_name)
            if "targets" in keywords_of(cls) and (
                targets or not task_named(evaluator_class.TARGETS).HAS_LABELS
            ):
                loader_config["targets"] = objective.targets_for(evaluator_class, targets)
            if "ignore_label" in evaluator_config and "ignore_label" in keywords_of(cls):
                loader_config.setdefault("ignore_label", evaluator_config.pop("ignore_label"))
            is_per_pixel = task_named(evaluator_class.TARGETS).PER_PIXEL
            if self._given_net is not None and IMPLIED in keywords_of(cls) and not is_per_pixel:
                loader_config.setdefault(IMPLIED, signatures.reading_for(self._given_net))
            self.loader = make(cls, "loader", loader_config)
        elif loader_config:
            raise ConfigError("loader_factory makes the loader, so loader_config would have no effect.")
        else:
            self.loader = loader_factory(self)
        self.forwards: list[Forward] = []
        self.evaluator: Any = make(evaluator_class, "evaluator", of_loss | evaluator_config)
        self.evaluator.follow_task_of(self.loader)
        self.decision = make(Decision, "decision", decision_config)
        self.lr_adjuster: LearningRateAdjust | None = None
        if as_dict(lr_adjuster_config, "lr_adjuster_config"):
            self.lr_adjuster = make(LearningRateAdjust, "lr_adjuster", lr_adjuster_config)
        self.updater = make(Updater, "updater", updater_config)
        self.best_weights = BestWeights(self, name="best_weights", decision=self.decision)
        self.tester = Tester(self, name="tester", loader=self.loader, best_weights=self.best_weights)
        self._backward: GradientUnits | None = None
        self._first_of_update: Unit = self.updater
        self.moving_average: MovingAverage | None = None
        if moving_average is not None:
            self.moving_average = MovingAverage(self, name="moving_average", decay=moving_average)
            self.moving_average.link_from(self.updater).link_attrs(self.updater, "update_count")
            self.moving_average.link_attrs(self.loader, "training", "train_ended")
        self._last_of_step: Unit = self.best_weights.link_from(self.moving_average or self.updater)
        if self.layers:
            self.create_workflow()

    @property
    def gds(self) -> list[GradientDescentBase]:
        """The gradient units, first layer first. `initialize` drops those below which nothing learns."""
        return [] if self._backward is None else list(reversed(self._backward.gds.values()))

    @property
    def plan(self) -> StepPlan:
        """The plan of a step, with its fusions and its memory. It exists once the workflow is initialized."""
        return self.memory_policy.plan

    def create_workflow(self) -> None:
        """Link the graph. Subclasses may call the ``link_`` methods in their own way."""
        self.link_repeater(self.start_point)
        self.link_loader(self.repeater)
        self.link_forwards(("input", "minibatch_data"), self.loader)
        self.link_evaluator(self.forwards[-1])
        self.link_decision(self.evaluator)
        last: Unit = self.link_gds(self.decision)
        if self.lr_adjuster is not None:
            last = self.link_lr_adjuster(last)
        self.link_loop(last)
        self.link_end_point()

    def link_repeater(self, *parents: Unit) -> Repeater:
        return self.repeater.link_from(*parents)

    def link_loader(self, *parents: Unit) -> Any:
        """Link the tester, which decides what the next step is for, and then the loader."""
        self.loader.link_from(self.tester.link_from(*parents))
        self.loader.gate_block = self.tester.complete
        return self.loader

    def link_forwards(self, init_attrs: tuple[str, str], *parents: Unit) -> Forward:
        """Make the forward units. `init_attrs` is ``("input", name of the data in the first parent)``."""
        under_softmax = isinstance(self.evaluator, EvaluatorSoftmax)
        if self._given_net is not None:
            fitting = objective.with_head_for(self._given_net, self.evaluator.task_class)
            if fitting is not self._given_net:
                self._take_layers(fitting)
            activation = self.evaluator.output_activation
            self.layers = objective.fitted_to_loss(self.layers, self._given_net, under_softmax, activation)
            stored = stored_net_for(self._given_net)
            if stored is not None and not have_same_layers(stored, self._listed_net()):
                self.warning("The model gives other layers than the stored run has. The run keeps its own.")
                self._take_layers(stored)
        check_softmax(self.layers, under_softmax)
        (mine, theirs), net = init_attrs, self._listed_net()
        units = make_forwards(self, Plan(net, differentiate(net)), {INPUT: (parents[0], theirs)}, mine)
        self.forwards = list(units.values())
        link_in_turn(self.forwards, parents)
        for forward in self.forwards:
            forward.link_attrs(self.loader, *_BATCH, ("batch_offset", "minibatch_start"))
        return self.forwards[-1]

    def link_evaluator(self, *parents: Unit) -> Any:
        return self.evaluator.link_net(self.forwards[-1]).link_loader(self.loader).link_from(*parents)

    def link_decision(self, *parents: Unit) -> Decision:
        return self.decision.watch(self.loader, self.evaluator).link_from(*parents)

    def link_gds(self, *parents: Unit) -> Unit:
        """Make the gradient units, which leave the update to the updater. Returns the one that runs last."""
        check_gd_config(self.gd_config, self.layers)
        net = self._listed_net()
        if (
            given := self._given_net
        ) is not None and self.memory_policy.keep != "all":  # Shapes spare some sums.
            net = net.replace(*(net[n.name].changed(output=n.output) for n in given.nodes if n.name in net))
        backward, errors = differentiate(net), [(self.evaluator, "err_output")]
        self._backward = GradientUnits(self, backward, self.forwards_by_name, errors, self.gd_config)
        link_in_turn(self._backward.units, parents)
        for unit in self._backward.units:
            unit.gate_skip = self.decision.gd_skip
        self.updater.add_gd_unit(*(gd for gd in self.gds if gd.apply_gradient))
        return [*parents, *self._backward.units][-1]

    def link_lr_adjuster(self, *parents: Unit) -> LearningRateAdjust:
        """Link the schedule, between the gradient units and the updater."""
        adjuster = self.lr_adjuster = self.lr_adjuster or LearningRateAdjust(self, name="lr_adjuster")
        adjuster.link_attrs(self.decision, "max_epochs").link_attrs(self.loader, "minibatches_per_epoch")
        return adjuster.add_gd_unit(*self.gds).link_from(*parents)

    def link_loop(self, *parents: Unit) -> None:
        """End the step with the update and all that follows it, and link the edge back to the repeater."""
        self.updater.link_attrs(self.loader, ("batch_size", "total_minibatch_size"), "train_ended")
        self.updater.link_attrs(self.evaluator, "step_weight").gate_skip = self.decision.gd_skip
        if self.moving_average is not None:
            self.moving_average.returner.insert_after(self.loader)
        self._first_of_update.link_from(*parents)
        self.repeater.link_from(self._last_of_step)

    def link_end_point(self, *parents: Unit) -> Unit:
        """End the run once the tester is complete."""
        self.end_point.gate_block = ~self.tester.complete
        self.end_point.ignores_gate <<= True
        return self.end_point.link_from(self.tester, *parents)

    def link_after_step(self, unit: _U) -> _U:
        """Run `unit` after each whole step, of any set, and after the units that were linked so before.

        There the state of all units is one from which the run can go on.
        """
        last, self._last_of_step = self._last_of_step, unit
        return unit.insert_after(last)

    def link_before_update(self, unit: _U) -> _U:
        """Run `unit` in training steps, once all gradients are written and just before the updater."""
        if self._first_of_update is self.updater:
            self._first_of_update = unit
        unit.link_from(*self.updater.links_from).gate_skip = self.decision.gd_skip
        self.updater.unlink_before().link_from(unit)
        return unit

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        """Initialize in stages: the data shapes the net, and its parameters shape the backward pass."""
        kwargs["device"] = self._device_ = device_from(device or self._device_)
        for unit in self.units:
            unit.is_initialized = False
        if self._make_layers is not None:
            self.loader.initialize(**kwargs)
            self._take_layers(self._make_layers(self.loader))
            self._make_layers = None
            self.create_workflow()
        self._initialize_units([self.loader], kwargs)
        self._follow_signature()
        size = self._fit_to_targets()
        self.memory_policy.prepare(self, [*self.forwards, *(self._backward.units if self._backward else ())])
        self._initialize_forwards(kwargs)
        if self.forwards:
            objective.require_logits(self.evaluator, self.forwards[-1], size)
            check_samples(self, self.forwards_by_name)
        self._spare_needless_work()
        self._initialize_the_rest(kwargs)
        self._follow_evaluator()
        gds = {} if self._backward is None else self._backward.gds
        self.memory_policy.apply(self, self._listed_net(), self.forwards_by_name, gds)
        return None

    def evaluate(self) -> Score:
        """Score the test set with the best weights so far, and leave training where it stands."""
        if not self.is_initialized:
            self.initialize()
        if not self.loader.class_lengths[TEST]:
            raise LoaderError(f"{self.loader.description} has no test samples.")
        self.tester.test_only = True
        self.run()
        score = self.decision.scores[TEST]
        if score is None:
            raise GraphError(f"{self} was stopped before the whole test set was scored.")
        return score

    @property
    def forwards_by_name(self) -> dict[str, Forward]:
        return dict(zip((layer["name"] for layer in self.layers), self.forwards, strict=False))

    def _listed_net(self) -> Net:
        """The net of `layers`, which a subclass may edit. It has no shapes: those come with the data."""
        states = {} if self._given_net is None else {node.name: node.state for node in self._given_net.nodes}
        nodes = [node_of(layer).changed(state=states.get(layer["name"])) for layer in self.layers]
        return Net({INPUT: None}, nodes, [nodes[-1].name])

    def _take_layers(self, layers: Any) -> None:
        if isinstance(layers, Net):
            self._given_net, layers = layers_to_train(with_stored_inputs(layers))
        self.layers = resolve_layers(layers)
        if self.memory_policy.keep is None:
            self.memory_policy.keep = "all" if self._given_net is None else "needed"

    def _follow_signature(self) -> None:
        """Give the net the pixels that it knows, and match its classes with the loader's by name."""
        if self._given_net is None:
            return
        net = self._given_net = with_stored_inputs(self._given_net)
        signatures.normalize_for(net, self.loader)
        if not self._has_given_state:
            if net.dtype.itemsize > (dtype := self.loader.minibatch_data.dtype).itemsize:
                advice = 'To keep its digits, set root.common.engine.precision_type to "double".'
                self.warning("The net computes in %s, and is trained in %s. %s", net.dtype, dtype, advice)
            self._given_net = signatures.with_classes_in_order(net, getattr(self.loader, "class_names", None))
            if self._given_net is not net:
                for node in self._given_net.nodes:
                    offer_state(self.forwards_by_name[node.name], node.state or {})

    def _fit_to_targets(self) -> Any:
        """Returns the size that the net's output must have."""
        if (size := objective.output_size(self.evaluator, self.loader)) is None:
            return None
        if self._given_net is not None:
            objective.require_fit(self._given_net, size)
        sizes = objective.sizes_from_data(self._listed_net(), size) if self.forwards else {}
        for layer in self.layers:
            for name, value in sizes.get(layer["name"], {}).items():
                layer["->"][name] = value
                setattr(self.forwards_by_name[layer["name"]], name, value)
        return size

    def _follow_evaluator(self) -> None:
        """Only the data tells it whether classes are rare."""
        if not self.evaluator.is_initialized:
            return
        if self._chooses_criterion and self.decision.best_by == "accuracy":
            self.decision.best_by = self.evaluator.criterion
        if hasattr(self.loader, "findings_"):
            self.loader.findings_.facts += self.evaluator.facts

    def _initialize_forwards(self, kwargs: dict[str, Any]) -> None:
        if self._given_net is None:
            self._initialize_units(self.forwards, kwargs)
            return
        (wanted,), data = self._given_net.inputs.values(), self.loader.minibatch_data
        if "T" in wanted.axes and data.ndim != len(wanted.axes):
            layouts = setting("layout", "NTC"), setting("layout", "NCT")
            advice = remedy("Set {}, or {} if the channels come before the steps.", *layouts)
            raise ConfigError(f"The net takes {wanted}, and the loader gives {data.shape}. {advice}")
        data.axes = wanted.axes
        try:
            self._initialize_units(self.forwards, kwargs)
        except BadFormatError as error:
            if data.shape[1:] != wanted.sample_shape:
                error.add_note(
                    f"The net's samples have the shape {wanted.sample_shape}, the data's {data.shape[1:]}."
                )
            raise
        check_sample_shape(self._given_net, data.shape[1:], self.forwards_by_name)
        if not self._has_given_state:
            given = [node for node in self._given_net.nodes if node.state is not None]
            forwards = self.forwards_by_name
            for node in given:
                give_state(node.name, forwards[node.name], node.state or {})
            self._given_net = self._given_net.replace(*(node.changed(state={}) for node in given))
        self._has_given_state = True

    def _spare_needless_work(self) -> None:
        if self._backward is not None:
            self._sparing.apply(self, self._listed_net(), self.forwards_by_name, self._backward)
