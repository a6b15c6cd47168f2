"""The workflow that builds the usual training loop around a `Net` or a list of layers.

Each step runs these units in turn. The gradient units and the updater are skipped outside training::

    repeater > tester > loader > forwards > evaluator > decision > gds > updater > best_weights

If they are configured, `lr_adjuster` runs just before the updater, and `moving_average` just after it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from veles_lite.accelerated_units import AcceleratedWorkflow
from veles_lite.backends import Device, device_from
from veles_lite.error import ConfigError, GraphError, LoaderError, MissingAttributeError
from veles_lite.loader import TEST, loader_class
from veles_lite.loader.formats.options import IMPLIED_SETTINGS_KEY
from veles_lite.net import Net
from veles_lite.net.integers import integer_inputs
from veles_lite.net.layer_list import as_dict, listed, resolve_layers
from veles_lite.net.lowering import link_in_turn
from veles_lite.net.plan import Plan
from veles_lite.plumbing import Repeater
from veles_lite.settings import keywords_of, number, optional
from veles_lite.support.dtypes import precision_of
from veles_lite.tasks import task_named
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.best_weights import BestWeights, Tester
from veles_lite.znicz.decision import Decision
from veles_lite.znicz.evaluator import Score
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase
from veles_lite.znicz.lr_adjust import LearningRateAdjust
from veles_lite.znicz.moving_average import MovingAverage
from veles_lite.znicz.training import objective, signatures
from veles_lite.znicz.training.backward import BackwardPass, frozen_epochs_by_layer
from veles_lite.znicz.training.evaluator_base import EvaluatorBase
from veles_lite.znicz.training.feature_cache import DEFAULT_MEGABYTES, link_feature_cache
from veles_lite.znicz.training.live_net import check_samples, net_of
from veles_lite.znicz.training.memory_policy import MemoryPolicy
from veles_lite.znicz.training.net_units import NetUnits
from veles_lite.znicz.updater import Updater

__all__ = ["StandardWorkflow"]

_U = TypeVar("_U", bound=Unit)
_Layers = Sequence[Any] | Net
_LayerList = list[dict[str, Any]]
#: What every layer links from the loader. A pair has the layer's name for an attribute, then the loader's.
_BATCH_LINKS = (
    ("batch_size", "minibatch_size"),
    ("total_batch_size", "total_minibatch_size"),
    ("batch_offset", "minibatch_start"),
    "training",
)


class StandardWorkflow(AcceleratedWorkflow):
    """Trains the net that `layers` describes on the data of a loader, then scores the test set.

    `layers` is a list of layers or a `Net`, or a function that makes one from the initialized loader. Each
    ``*_config`` holds the keywords of one unit; `gd_config` holds those of every gradient unit.
    `loss_function` is a name, ``{"formula": ...}`` or an evaluator class.
    `moving_average` is the decay of an average of the weights, which is then what is validated and kept.
    `frozen_epochs` freezes all layers before the head, or those that it names, for so many epochs.
    `feature_cache_mb` limits the memory for caching the output of the frozen first layers.
    `keep` says which layers' outputs and gradients stay readable. It is ``"all"``, ``"needed"`` for only
    those that training needs, or a list of further layers. The default is ``"needed"`` only for a `Net`.
    `input_precision` is that setting for all layers with matrix products. In a list, a layer's own one wins.
    """

    def __init__(
        self,
        workflow: Workflow | None = None,
        *,
        layers: _Layers | Callable[[Any], _Layers],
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
        input_precision: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.frozen_epochs = frozen_epochs
        self.feature_cache_mb = optional(number(0))(feature_cache_mb, "feature_cache_mb", "the workflow")
        self.gd_config = as_dict(gd_config, "gd_config")
        self.memory_policy = MemoryPolicy(keep)
        self.input_precision = input_precision

        # The net. If `layers` is a function, there is none until `initialize` has read the data.
        self._make_layers = layers if callable(layers) else None
        #: The workflow's one `Net`, with its forward units by name.
        self.net_units: NetUnits = None  # type: ignore[assignment]
        self.forwards: list[Forward] = []
        self._backward: BackwardPass | None = None
        self._has_frozen_layers_linked = False
        #: Each list that `layers` has returned before `initialize`, with a second copy that reveals edits.
        self._returned_layers: list[tuple[_LayerList, _LayerList]] = []
        if not callable(layers):
            self._set_net(layers)

        # The data and the loss.
        loader_config = as_dict(loader_config, "loader_config")
        evaluator_config = as_dict(evaluator_config, "evaluator_config")
        targets = loader_config.get("targets")
        self.loss_function = self._resolve_loss(loss_function, targets)
        evaluator_class, implied_config = objective.evaluator_for(self.loss_function, targets)
        self.repeater = Repeater(self, name="repeater")
        if loader_factory is None:
            self.loader = self._make_loader(loader_name, loader_config, evaluator_class, evaluator_config)
        elif loader_config:
            raise ConfigError("loader_factory makes the loader, so loader_config would have no effect.")
        else:
            self.loader = loader_factory(self)
        self.evaluator: Any = self._make_unit(evaluator_class, "evaluator", implied_config | evaluator_config)
        self.evaluator.follow_task_of(self.loader)

        # The rest of the loop.
        decision_config = as_dict(decision_config, "decision_config")
        self._has_default_best_by = decision_config.get("best_by") is None
        if self._has_default_best_by:
            decision_config.pop("best_by", None)
        self.decision = self._make_unit(Decision, "decision", decision_config)
        self.lr_adjuster: LearningRateAdjust | None = None
        if as_dict(lr_adjuster_config, "lr_adjuster_config"):
            self.lr_adjuster = self._make_unit(LearningRateAdjust, "lr_adjuster", lr_adjuster_config)
        self.updater = self._make_unit(Updater, "updater", updater_config)
        self.best_weights = BestWeights(self, name="best_weights", decision=self.decision)
        self.tester = Tester(self, name="tester", loader=self.loader, best_weights=self.best_weights)
        self.moving_average: MovingAverage | None = None
        if moving_average is not None:
            self.moving_average = MovingAverage(self, name="moving_average", decay=moving_average)
            self.moving_average.link_from(self.updater).link_attrs(self.updater, "update_count")
            self.moving_average.link_attrs(self.loader, "training", "train_ended")
        #: The units that `link_before_update` and `link_after_step` have linked.
        self._added_units: list[Unit] = []
        self._first_update_unit: Unit = self.updater
        self._last_step_unit: Unit = self.best_weights.link_from(self.moving_average or self.updater)
        if self._make_layers is None:
            self.create_workflow()

    @property
    def net(self) -> Net:
        """A copy of the net with its current settings and weights, and the signature of this run."""
        if (net := net_of(self, with_state=True)) is None:
            raise MissingAttributeError(f"{self} has no net yet: initialize it first.")
        preprocessing = getattr(self.loader, "preprocessing", None)
        return signatures.with_trained_signature(objective.without_softmax(net), preprocessing)

    @property
    def layers(self) -> _LayerList:
        """A copy of the net's layers in running order, with all names and inputs filled in, as plain data.

        Editing it does not change the net. `initialize` raises an error if it has been edited.
        """
        layers = self._list_layers()
        if not self.is_initialized:
            self._returned_layers.append((layers, self._list_layers()))
        return layers

    @property
    def gds(self) -> list[GradientDescentBase]:
        """The gradient units, first layer first. `initialize` drops those that no learning needs."""
        return [] if self._backward is None else list(reversed(self._backward.gds.values()))

    @property
    def plan(self) -> Plan:
        """The plan of a step, with its fusions and its memory. It exists once the workflow is initialized."""
        return self.memory_policy.plan

    # Initializing and running

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        """Initialize the units in the order in which they depend on each other.

        The data decides the net's shapes, the net's parameters decide which gradients are needed, and only
        the complete step can be planned.
        """
        kwargs["device"] = self._device_ = device_from(device or self._device_)
        for unit in self.units:
            unit.is_initialized = False
        self._initialize_loader(kwargs)
        self._refuse_edited_layers()
        self.memory_policy.prepare(self, [*self.forwards, *(self._backward.units if self._backward else ())])
        self._initialize_net(kwargs)
        self._prune_backward()
        self._initialize_the_rest(kwargs)
        self._apply_evaluator_defaults()
        gds = {} if self._backward is None else self._backward.gds
        self.memory_policy.apply(self, self.net_units.net, self.net_units.forwards, gds)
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

    # Linking the graph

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
        """Link the unit with which each step begins."""
        return self.repeater.link_from(*parents)

    def link_loader(self, *parents: Unit) -> Any:
        """Link the tester, which decides what the next step is for, and then the loader."""
        self.loader.link_from(self.tester.link_from(*parents))
        self.loader.gate_block = self.tester.complete
        return self.loader

    def link_forwards(self, init_attrs: tuple[str, str], *parents: Unit) -> Forward:
        """Make the forward units. `init_attrs` is ``("input", name of the data in the first parent)``."""
        self._fit_net_to_loss()
        input_name, data_name = init_attrs
        self.net_units.make_forwards(self, (parents[0], data_name), input_name)
        self.forwards = list(self.net_units.forwards.values())
        link_in_turn(self.forwards, parents)
        for forward in self.forwards:
            forward.link_attrs(self.loader, *_BATCH_LINKS)
        return self.forwards[-1]

    def link_evaluator(self, *parents: Unit) -> Any:
        """Link the loss to the last layer and to the loader's targets."""
        return self.evaluator.link_net(self.forwards[-1]).link_loader(self.loader).link_from(*parents)

    def link_decision(self, *parents: Unit) -> Decision:
        """Link the unit that records the scores and decides when to stop."""
        return self.decision.watch(self.loader, self.evaluator).link_from(*parents)

    def link_gds(self, *parents: Unit) -> Unit:
        """Make the gradient units, which leave the update to the updater. Return the one that runs last."""
        loss_gradient = (self.evaluator, "err_output")
        keeps_err_inputs = self.memory_policy.keep == "all"
        self._backward = BackwardPass(self, self.net_units, loss_gradient, self.gd_config, keeps_err_inputs)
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
        """Link the updater after `parents`, and the step's last unit back to the repeater."""
        self.updater.link_attrs(self.loader, ("batch_size", "total_minibatch_size"), "train_ended")
        self.updater.link_attrs(self.evaluator, "step_weight").gate_skip = self.decision.gd_skip
        if self.moving_average is not None:
            self.moving_average.returner.insert_after(self.loader)
        self._first_update_unit.link_from(*parents)
        self.repeater.link_from(self._last_step_unit)

    def link_end_point(self, *parents: Unit) -> Unit:
        """End the run once the tester is complete."""
        self.end_point.gate_block = ~self.tester.complete
        self.end_point.ignores_gate <<= True  # One parent is enough. <<= sets a shared flag in place.
        return self.end_point.link_from(self.tester, *parents)

    def link_after_step(self, unit: _U) -> _U:
        """Run `unit` at the end of every step, also outside training, after units linked this way earlier.

        At that point, the state of all units is one from which the run can be resumed.
        """
        self._add_once(unit)
        last, self._last_step_unit = self._last_step_unit, unit
        return unit.insert_after(last)

    def link_before_update(self, unit: _U) -> _U:
        """Run `unit` in training steps, once all gradients are written and just before the updater."""
        self._add_once(unit)
        if self._first_update_unit is self.updater:
            self._first_update_unit = unit
        unit.link_from(*self.updater.links_from).gate_skip = self.decision.gd_skip
        self.updater.unlink_before().link_from(unit)
        return unit

    def _add_once(self, unit: Unit) -> None:
        """Refuse a unit that is in the loop already. At two places of a step, it would wait for itself."""
        if unit in self._added_units and (unit.links_from or unit.links_to):
            raise GraphError(f"{unit} is in the loop already. To run it twice in a step, make a second unit.")
        self._added_units.append(unit)

    # The constructor's helpers

    def _make_unit(self, cls: Callable[..., _U], name: str, config: Any) -> _U:
        return cls(self, **{"name": name} | as_dict(config, f"{name}_config"))

    def _set_net(self, layers: _Layers) -> None:
        """Make `layers` the workflow's net."""
        self.net_units = NetUnits(layers)
        net = signatures.with_stored_inputs(self.net_units.net)
        overrides = not self.net_units.is_from_list
        self.net_units.net = net.with_input_precision(self.input_precision, overrides=overrides)
        if self.memory_policy.keep is None:
            self.memory_policy.keep = "all" if self.net_units.is_from_list else "needed"

    def _resolve_loss(self, loss: Any, targets: str | None) -> Any:
        if not loss:
            return objective.default_loss(targets, self.net_units)
        if isinstance(loss, str | type):
            return loss
        return as_dict(loss, "A loss_function that is no name or class")

    def _make_loader(
        self,
        name: str,
        config: dict[str, Any],
        evaluator_class: type[EvaluatorBase],
        evaluator_config: dict[str, Any],
    ) -> Any:
        """Make the loader, with the targets that the loss needs and the images that the net expects."""
        cls = loader_class(name)
        keywords, task = keywords_of(cls), task_named(evaluator_class.TARGETS)
        if "targets" in keywords and (config.get("targets") or not task.HAS_LABELS):
            config["targets"] = objective.targets_for(evaluator_class, config.get("targets"))
        # A loader that takes `ignore_label` relabels those pixels with the label that the evaluator ignores
        # by default, so the setting moves from the evaluator to the loader.
        if "ignore_label" in evaluator_config and "ignore_label" in keywords:
            config.setdefault("ignore_label", evaluator_config.pop("ignore_label"))
        is_net_given = self.net_units is not None and not self.net_units.is_from_list
        if is_net_given and IMPLIED_SETTINGS_KEY in keywords and not task.PER_PIXEL:
            # The implied settings are defaults, which the user's own override.
            config.setdefault(IMPLIED_SETTINGS_KEY, signatures.loader_settings_for(self.net_units.net))
        return self._make_unit(cls, "loader", config)

    def _fit_net_to_loss(self) -> None:
        """Give a `Net` the last layers that the loss needs. A list of layers must have them already."""
        if not self.net_units.is_from_list:
            net = objective.with_head_for(self.net_units.net, self.evaluator.task_class)
            self.net_units.net = objective.with_loss_layers(net, self.evaluator)
            if (stored := signatures.stored_net_if_different(self.net_units.net)) is not None:
                self.warning("The model gives other layers than the stored run has. The run keeps its own.")
                self._set_net(stored)
        objective.check_softmax(self.net_units.net, self.evaluator)

    def _list_layers(self) -> _LayerList:
        if self.net_units is None:
            return []
        return resolve_layers([listed(node) for node in self.net_units.net.nodes])

    # The steps of `initialize`

    def _refuse_edited_layers(self) -> None:
        """Raise an error if the user has edited `layers`, presumably expecting that to change the net."""
        returned, self._returned_layers = self._returned_layers, []
        # The lists are compared as text, since == fails on a setting that is an ndarray.
        if any(repr(layers) != repr(original) for layers, original in returned):
            raise ConfigError(
                f"The layers of {self} were edited, but workflow.layers is only a copy, so the net has not "
                "changed. Edit the list before you pass it as layers=, or assign a setting to the layer's "
                "unit, workflow[name]."
            )

    def _initialize_loader(self, kwargs: dict[str, Any]) -> None:
        """Read the data. If the net depends on that, make and link it now."""
        if self._make_layers is None:
            self.loader.gives_indices = self._data_is_only_indices()
            self._initialize_units([self.loader], kwargs)
        else:
            self.loader.initialize(**kwargs)
            self._set_net(self._make_layers(self.loader))
            self._make_layers = None
            self.create_workflow()

    def _data_is_only_indices(self) -> bool:
        """Return whether the loader may serve integers, because only layers such as embeddings read them."""
        net_units, data = self.net_units, self.loader.minibatch_data
        if not (net_units.forwards and integer_inputs(net_units.net)):
            return False
        readers = {
            unit for unit in self.walk() if any(getattr(unit, name) is data for name in unit.data_links)
        }
        own = {*self.forwards, *self.gds}
        return readers <= own and not net_units.is_rewired(data, self.forwards[-1])

    def _initialize_net(self, kwargs: dict[str, Any]) -> None:
        """Fit the net to the data, and initialize the forward units, which gives the net its shapes."""
        net_units = self.net_units
        if not net_units.forwards:  # A subclass has linked layers of its own.
            return
        if not net_units.is_from_list:
            self._follow_signature()
        if (size := objective.output_size(self.evaluator, self.loader)) is not None:
            if not net_units.is_from_list:
                objective.check_head(objective.without_softmax(net_units.net), size)
            net_units.change_settings(objective.head_settings(net_units.net, size))
        net_units.initialize(
            self.loader.minibatch_data, lambda: self._initialize_units(self.forwards, kwargs)
        )
        objective.check_output(self.evaluator, self.forwards[-1], size)
        check_samples(self, self.loader, net_units.forwards)

    def _follow_signature(self) -> None:
        """Have the loader normalise images as a trained net expects, and order the net's classes by name."""
        net = signatures.with_stored_inputs(objective.without_softmax(self.net_units.net))
        signatures.normalize_for(net, self.loader)
        if not self.net_units.is_shaped:
            if net.dtype.itemsize > (dtype := precision_of(self.loader.minibatch_data.dtype)).itemsize:
                advice = 'To keep its digits, set root.common.engine.precision_type to "double".'
                self.warning("The net computes in %s, and is trained in %s. %s", net.dtype, dtype, advice)
            net = signatures.with_classes_in_order(net, getattr(self.loader, "class_names", None))
        self.net_units.update_from(net)

    def _prune_backward(self) -> None:
        """Drop the gradient units that no learning needs, and link the freeze timers and feature cache."""
        if (backward := self._backward) is None:
            return
        frozen = frozen_epochs_by_layer(self.net_units.net, self.frozen_epochs)
        frozen |= dict.fromkeys(self._layers_with_fixed_statistics(), math.inf)
        dropped = backward.prune(frozen)
        for unit in (self.updater, self.lr_adjuster):
            if unit is not None:
                unit.gd_units[:] = [gd for gd in unit.gd_units if gd not in dropped]
        if self._has_frozen_layers_linked:  # The workflow is being initialized a second time.
            return
        self._has_frozen_layers_linked = True
        backward.link_freeze_timers(self.loader)
        megabytes = self.feature_cache_mb
        if megabytes is None:
            # A cached layer is skipped and its output goes stale, so the cache is on only if the user has
            # given up reading the outputs, or has asked for frozen epochs.
            is_on = self.memory_policy.keep == "needed" or any(frozen.values())
            megabytes = DEFAULT_MEGABYTES if is_on else 0
        link_feature_cache(self, self.loader, self.net_units.forwards, backward, megabytes)

    def _layers_with_fixed_statistics(self) -> list[str]:
        """Return the layers with running statistics, if an imported model is trained at a rate of 0.

        Such a run is expected to leave the model's predictions as they are.
        """
        names = ("learning_rate", "learning_rate_bias")
        rates = [getattr(gd, name, None) for gd in self.gds for name in names]
        if self.lr_adjuster is not None:
            rates += self.lr_adjuster.base_rates
        if any(rates) or not self.net_units.net.is_imported:
            return []
        layers = [name for name, unit in self.net_units.forwards.items() if hasattr(unit, "running_mean")]
        if layers:
            self.info("Every learning rate is 0, so the model's running statistics stay as well.")
        return layers

    def _apply_evaluator_defaults(self) -> None:
        """Set the default ``best_by``, which depends on the class weights, and add the weights to the log."""
        if not self.evaluator.is_initialized:
            return
        if self._has_default_best_by and self.decision.best_by == "accuracy":
            self.decision.best_by = self.evaluator.ranking_metric
        if hasattr(self.loader, "findings_"):
            self.loader.findings_.facts += self.evaluator.log_facts
