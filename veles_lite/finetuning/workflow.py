"""The workflow that gives a pretrained net a new head, and trains that first."""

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
from veles_lite.loader.formats.options import IMPLIED
from veles_lite.loader.pipeline.operation import Operation
from veles_lite.net import Net
from veles_lite.net.layer_list import as_dict
from veles_lite.settings import keywords_of
from veles_lite.sizing import Sizing
from veles_lite.snapshots.container import Snapshot
from veles_lite.support.ranges import require_number
from veles_lite.support.remedies import remedy, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.standard_workflow import StandardWorkflow


class FineTuning(StandardWorkflow):
    """Trains a head on the model that `weights` names, and after `head_epochs` its body too.

    `weights` is anything that `import_model` takes, the bare weights of a ResNet, or None for an untrained
    ResNet-18. The head is new, unless the model knows all of the data's classes by name. With `freeze` the
    body never learns. Normalising layers keep the model's statistics, unless `update_statistics`.
    `image_size`, `mean` and `std`, which are on the scale from 0 to 1, and the ``learning_rate`` in
    `gd_config`, which is the body's, follow the model unless they are given. With `mirror`, training images
    are mirrored at random; with ``"auto"``, only if a measurement shows that this keeps their class.
    """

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
        _resumed: Snapshot | None = None,
        **kwargs: Any,
    ) -> None:
        if own := sorted({"layers", "frozen_epochs", "loader_factory"} & set(kwargs)):
            raise ConfigError(f"FineTuning sets {own[0]} itself. For your own, use a StandardWorkflow.")
        for name, value in (("freeze", freeze), ("update_statistics", update_statistics)):
            if value not in (True, False, None):
                raise ConfigError(f"{name} is True or False, not {value!r}.")
        if mirror not in (True, False, "auto"):
            raise ConfigError(f"mirror is True, False or 'auto', not {mirror!r}.")
        if head_epochs is not None:
            require_number("fine-tuning", "head_epochs", head_epochs, whole=True)
        weights = None if weights in ("", False) else weights
        backbone = resumed_backbone(_resumed, image_size) if _resumed else open_backbone(weights, image_size)
        channels = recipe.channels_of(backbone)

        gd_config = {"optimizer": "adamw"} | as_dict(gd_config, "gd_config")
        decision_config = as_dict(decision_config, "decision_config")
        asked = {
            "learning_rate": gd_config.get("learning_rate"),
            "head_epochs": head_epochs,
            "update_statistics": update_statistics,
            "best_by": decision_config.get("best_by"),
            "mirror": None if mirror == "auto" else mirror,
        }
        if _resumed is not None:
            usual = recipe.of_run(_resumed)
            taken = dataclasses.replace(backbone.input, channel_order=usual["channel_order"])
            backbone = dataclasses.replace(backbone, input=taken)
        else:
            usual = recipe.for_backbone(backbone, gd_config["optimizer"])
        self._choices = usual | {name: value for name, value in asked.items() if value is not None}
        self._freeze, self._updates_statistics = freeze, self._choices["update_statistics"]
        self._head_learning_rate, self._is_resumed = head_learning_rate, _resumed is not None
        self._records_choices = _resumed is None or "." in _resumed.units
        #: How many operations at the start of the pipeline adapt arrays to the model.
        self._first_steps = 0
        self._follows_model = _resumed is None and mean is None and std is None
        self._backbone: Backbone | None = backbone

        given, loader_config = {"mean": mean, "std": std}, as_dict(loader_config, "loader_config")
        taken = recipe.prepared(backbone, given)
        flips = [RandomHorizontalFlip()] if self._choices["mirror"] else []
        loader_config["pipeline"] = [*flips, *(loader_config.get("pipeline") or ()), *taken.pipeline()]
        reading = taken.loader_settings() | {"image_size": backbone.size, "channels": channels}
        if IMPLIED in (known := keywords_of(loader_class(loader_name))):
            loader_config[IMPLIED] = reading
        else:
            loader_config = {name: value for name, value in reading.items() if name in known} | loader_config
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
        how, guess = recipe.about_images(backbone, given)
        self.info("%s", how)
        if guess:
            self.warning("%s", guess)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if self._choices["head_epochs"] is None:  # Only now is the length of the run final.
            self._choices["head_epochs"] = round(recipe.HEAD_SHARE * (self.decision.max_epochs or 10))
        self.frozen_epochs = epochs = math.inf if self._freeze else self._choices["head_epochs"]
        super().initialize(device=device, **kwargs)
        self.info("%s", recipe.about_training(epochs, self.gd_config["learning_rate"]))
        return None

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | (self._choices if self._records_choices else {})

    def _prune_backward(self) -> None:
        super()._prune_backward()
        for layer in () if self._updates_statistics else self.forwards:
            if hasattr(layer, "running_mean"):
                layer.link_attrs(self, ("training", "_updates_statistics"))

    def _net_for(self, loader: FullBatchLoader) -> Net:
        """Settle all that depends on the data, which `loader` has read by now."""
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
        """Arrays and packs come at a size and on a scale of their own, whatever the loader is told."""
        if self._first_steps:  # A first device has failed since.
            return
        if self._follows_model:
            some = spaced_rows(loader.samples_, loader.schedule_.members[TRAIN])
            self._choices["rescales"] = recipe.are_from_0_to_1(some, backbone.input)
        steps = self._sizing(loader, backbone)
        if self._choices["rescales"]:
            self.info("The images' values are from 0 to 1, so they are multiplied by 255.")
            steps.append(Normalize(0, 1 / 255))
        if not steps:
            return
        loader.pipeline[:0], self._first_steps = steps, len(steps)
        said, log = set(loader.findings_.doubts), logging.getLogger("veles_lite")
        log.addFilter(is_new := lambda record: record.getMessage() not in said)
        try:
            loader.initialize(device=self.device)
        finally:
            log.removeFilter(is_new)

    def _sizing(self, loader: FullBatchLoader, backbone: Backbone) -> list[Operation]:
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
        verdict = mirroring.Verdict(False, "that is measured only where each image has one class")
        if loader.has_labels:  # The first process decides, since other devices may round otherwise.
            verdict = mirroring.Verdict(*self.peers.gather(list(mirroring.measure(net, features, loader)))[0])
        self._choices["mirror"] = verdict.keeps_class
        advice = remedy("To overrule this, set {}.", setting("mirror", not verdict.keeps_class))
        done = "mirrored at random" if verdict.keeps_class else "not mirrored"
        self.info("Images are %s: %s. %s", done, verdict.reason, advice)
        if verdict.keeps_class:  # To initialize the loader again would decode all images again.
            for operations in (loader.pipeline, loader.operations_):
                operations.insert(self._first_steps, RandomHorizontalFlip())
            loader.rebuild_feeds()
