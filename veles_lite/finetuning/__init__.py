"""Fine-tuning: trains a new head on a pretrained model for your own images, and then the whole model."""

from __future__ import annotations

import dataclasses
import logging
import math
from typing import Any, Literal

from veles_lite.backends import Device
from veles_lite.error import ConfigError
from veles_lite.finetuning import mirroring, recipe
from veles_lite.finetuning.backbone import Backbone, image_shape, open_backbone, resumed_backbone
from veles_lite.loader import (
    TRAIN,
    CenterCrop,
    FullBatchLoader,
    Normalize,
    RandomHorizontalFlip,
    Resize,
    loader_class,
)
from veles_lite.loader.formats.dataset import spaced_rows
from veles_lite.loader.formats.options import IMPLIED_SETTINGS_KEY
from veles_lite.loader.pipeline.operation import Operation
from veles_lite.net import Net
from veles_lite.net.layer_list import as_dict
from veles_lite.settings import boolean, integer, keywords_of, one_of, optional
from veles_lite.sizing import Sizing
from veles_lite.snapshots.container import Snapshot
from veles_lite.support.remedies import keyword, remedy
from veles_lite.workflow import Workflow
from veles_lite.znicz.standard_workflow import StandardWorkflow

__all__ = ["FineTuning"]

#: A run without ``max_epochs`` is assumed to be this long, when choosing how long the head learns alone.
_ASSUMED_EPOCHS = 10


class FineTuning(StandardWorkflow):
    """Trains a head on the model that `weights` names, and after `head_epochs` its body too.

    `weights` is anything that `import_model` takes, a file with only a ResNet's weights, or None for an
    untrained ResNet-18. The head is new, unless the model has all of the data's classes by name. With
    `freeze` the body never learns. Batch norm keeps its running statistics, unless `update_statistics`.

    `image_size`, `mean` and `std` follow the model unless they are given; the last two are for pixel values
    from 0 to 1. The ``learning_rate`` in `gd_config` is the body's, and by default follows from its weights.
    With `mirror`, training images are mirrored at random; with ``"auto"``, only if a measurement shows that
    this keeps their class. `resumed_from` is the snapshot of a run that is resumed, which replaces `weights`.
    """

    FIXED_STATE = True

    def __init__(
        self,
        workflow: Workflow | None = None,
        *,
        weights: Any,
        freeze: bool = False,
        head_epochs: int | None = None,
        head_learning_rate: float = 0.01,
        update_statistics: bool | None = None,
        mirror: bool | Literal["auto"] = False,
        image_size: Any = None,
        mean: Any = None,
        std: Any = None,
        loader_name: str = "file",
        loader_config: Any = None,
        gd_config: Any = None,
        decision_config: Any = None,
        resumed_from: Snapshot | None = None,
        **kwargs: Any,
    ) -> None:
        if reserved := sorted({"layers", "frozen_epochs", "loader_factory"} & set(kwargs)):
            raise ConfigError(f"FineTuning sets {reserved[0]} itself. For your own, use a StandardWorkflow.")
        freeze = optional(boolean)(freeze, "freeze")
        update_statistics = optional(boolean)(update_statistics, "update_statistics")
        mirror = one_of(True, False, "auto")(mirror, "mirror")
        head_epochs = optional(integer(0))(head_epochs, "head_epochs", "fine-tuning")
        weights = None if weights in ("", False) else weights
        if resumed_from is None:
            backbone = open_backbone(weights, image_size)
        else:
            backbone = resumed_backbone(resumed_from, image_size)

        gd_config = {"optimizer": "adamw"} | as_dict(gd_config, "gd_config")
        decision_config = as_dict(decision_config, "decision_config")
        asked = {
            "learning_rate": gd_config.get("learning_rate"),
            "head_epochs": head_epochs,
            "update_statistics": update_statistics,
            "best_by": decision_config.get("best_by"),
            "mirror": None if mirror == "auto" else mirror,
        }
        if resumed_from is not None:
            defaults = recipe.stored_choices(resumed_from)
            model_input = dataclasses.replace(backbone.input, channel_order=defaults["channel_order"])
            backbone = dataclasses.replace(backbone, input=model_input)
        else:
            defaults = recipe.default_choices(backbone, gd_config["optimizer"])
        #: The run's choices, which its snapshots store. A choice that `initialize` has yet to make is None.
        self._choices = defaults | {name: value for name, value in asked.items() if value is not None}
        self._freeze, self._updates_statistics = freeze, self._choices["update_statistics"]
        self._head_learning_rate, self._is_resumed = head_learning_rate, resumed_from is not None
        # A snapshot has the workflow's own state under ".". An old snapshot may lack that entry. The resumed
        # run then does not store its choices either, so that its state keeps the same keys.
        self._records_choices = resumed_from is None or "." in resumed_from.units
        #: How many operations at the start of the pipeline adapt arrays to the model.
        self._adapting_operations = 0
        self._uses_models_scale = resumed_from is None and mean is None and std is None
        self._backbone: Backbone | None = backbone

        statistics, loader_config = {"mean": mean, "std": std}, as_dict(loader_config, "loader_config")
        loader_config = self._loader_config_for(backbone, statistics, loader_name, loader_config)
        super().__init__(
            workflow,
            layers=self._net_for,
            loader_name=loader_name,
            loader_config=loader_config,
            gd_config=gd_config | {"learning_rate": self._choices["learning_rate"]},
            decision_config=decision_config | {"best_by": self._choices["best_by"]},
            **kwargs,
        )
        if backbone.earlier_data is not None:
            self.loader.continue_after(backbone.earlier_data)
        description, warning = recipe.describe_images(backbone, statistics)
        self.info("%s", description)
        if warning:
            self.warning("%s", warning)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if self._choices["head_epochs"] is None:  # Only now is the length of the run final.
            self._choices["head_epochs"] = round(
                recipe.HEAD_SHARE * (self.decision.max_epochs or _ASSUMED_EPOCHS)
            )
        self.frozen_epochs = epochs = math.inf if self._freeze else self._choices["head_epochs"]
        super().initialize(device=device, **kwargs)
        self.info("%s", recipe.describe_training(epochs, self.gd_config["learning_rate"]))
        return None

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | (self._choices if self._records_choices else {})

    def _loader_config_for(
        self, backbone: Backbone, statistics: dict[str, Any], loader_name: str, config: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the user's loader `config`, with the reading and the pipeline that the model needs."""
        model_input = recipe.input_with_statistics(backbone, statistics)
        flips = [RandomHorizontalFlip()] if self._choices["mirror"] else []
        config["pipeline"] = [*flips, *(config.get("pipeline") or ()), *model_input.pipeline()]
        channels = recipe.channels_of(backbone)
        reading = model_input.loader_settings() | {"image_size": backbone.size, "channels": channels}
        if IMPLIED_SETTINGS_KEY in (keywords := keywords_of(loader_class(loader_name))):
            # These are defaults, which the user's settings override.
            return config | {IMPLIED_SETTINGS_KEY: reading}
        return {name: value for name, value in reading.items() if name in keywords} | config

    def _prune_backward(self) -> None:
        super()._prune_backward()
        if not self._updates_statistics:
            for layer in self.forwards:
                if hasattr(layer, "running_mean"):
                    # The link is to a constant False, so batch norm stays in evaluation mode when unfrozen.
                    layer.link_attrs(self, ("training", "_updates_statistics"))

    def _net_for(self, loader: FullBatchLoader) -> Net:
        """Return the net to train, and make the choices that depend on the data, which `loader` has read."""
        backbone = self._backbone
        assert backbone is not None
        self._adapt_arrays(loader, backbone)
        net = backbone.net
        if not self._is_resumed:
            known = recipe.with_known_classes(net, loader.class_names or ()) if loader.has_labels else None
            net = known or net.with_new_head()
            if known is not None:
                self.info("The model knows these classes by name, so the head starts from its own.")
        head = recipe.new_head_of(net).changed(gradient_settings={"learning_rate": self._head_learning_rate})
        if self._choices["mirror"] is None:
            self._measure_mirroring(loader, net, head.inputs[0])
        self._backbone = None  # The units take over its weights.
        return net.replace(*(node.changed(gradient_settings={}) for node in net.nodes)).replace(head)

    def _adapt_arrays(self, loader: FullBatchLoader, backbone: Backbone) -> None:
        """Resize and rescale images that come as arrays or packs, which the loader does not do by itself."""
        if self._adapting_operations:  # This is a second try, after a first device has failed.
            return
        if self._uses_models_scale:
            samples = spaced_rows(loader.samples_, loader.schedule_.members[TRAIN])
            self._choices["rescales"] = recipe.are_from_0_to_1(samples, backbone.input)
        steps = self._resize_operations(loader, backbone)
        if self._choices["rescales"]:
            self.info("The images' values are from 0 to 1, so they are multiplied by 255.")
            steps.append(Normalize(0, 1 / 255))
        if not steps:
            return
        loader.pipeline[:0], self._adapting_operations = steps, len(steps)
        # The loader starts again with the new pipeline. It must not repeat its warnings about the data.
        logged, log = set(loader.findings_.warnings), logging.getLogger("veles_lite")

        def is_new(record: logging.LogRecord) -> bool:
            return record.getMessage() not in logged

        log.addFilter(is_new)
        try:
            loader.initialize(device=self.device)
        finally:
            log.removeFilter(is_new)

    def _resize_operations(self, loader: FullBatchLoader, backbone: Backbone) -> list[Operation]:
        """Return the operations that bring the loader's images to the model's size, if they differ."""
        raw, served, size = loader.raw_state_.shape[:2], (loader.sample_shape or ())[:2], backbone.size
        if len(raw) != 2 or raw == size or served == image_shape(backbone.net)[:2]:
            return []
        if not self._is_resumed and isinstance(sizing := backbone.input.resize, Sizing):
            scaled = sizing.at((size[0], size[1])).scaled_size(raw)
            if scaled != size and scaled[0] >= size[0] and scaled[1] >= size[1]:
                self._choices["scaled_size"] = list(scaled)
        scaled = self._choices["scaled_size"]
        return [Resize(size)] if scaled is None else [Resize(scaled), CenterCrop(size)]

    def _measure_mirroring(self, loader: FullBatchLoader, net: Net, features: str) -> None:
        """Decide whether to mirror training images, by the output of the layer `features`."""
        verdict = mirroring.Verdict(False, "that is measured only where each image has one class")
        if loader.has_labels:  # The first process decides, since other devices may round differently.
            verdicts = self.peers.gather(list(mirroring.measure(net, features, loader)))
            verdict = mirroring.Verdict(*verdicts[0])
        self._choices["mirror"] = verdict.keeps_class
        advice = remedy("To overrule this, set {}.", keyword("mirror", not verdict.keeps_class))
        done = "mirrored at random" if verdict.keeps_class else "not mirrored"
        self.info("Images are %s: %s. %s", done, verdict.reason, advice)
        if verdict.keeps_class:  # Initializing the loader again would decode all images again.
            for operations in (loader.pipeline, loader.operations_):
                operations.insert(self._adapting_operations, RandomHorizontalFlip())
            loader.rebuild_feeds()
