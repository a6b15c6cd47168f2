"""The workflow that gives a pretrained net a new head, and trains that first."""

from __future__ import annotations

import math
from typing import Any

from veles_lite._engine.keywords import keywords_of
from veles_lite._support.ranges import require_number
from veles_lite.backends import Device
from veles_lite.error import ConfigError
from veles_lite.finetuning import _recipe
from veles_lite.finetuning._backbone import open_backbone, picture_shape, resumed_backbone
from veles_lite.loader import Resize, loader_class
from veles_lite.net._layer_list import as_dict
from veles_lite.snapshots._container import Snapshot
from veles_lite.workflow import Workflow
from veles_lite.znicz.batch_norm import BatchNorm
from veles_lite.znicz.standard_workflow import StandardWorkflow


class FineTuning(StandardWorkflow):
    """Trains a new head on the model that `weights` names, and after `head_epochs` its body too.

    `weights` is anything that `import_model` takes, the bare weights of a ResNet, or None for an untrained
    ResNet-18. With `freeze` the body never learns. Batch normalisation keeps the model's statistics, unless
    `update_statistics`. `image_size`, `mean` and `std`, which are on the scale from 0 to 1, and the
    ``learning_rate`` in `gd_config`, which is the body's, follow the model unless they are given.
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
        if taken := sorted({"layers", "frozen_epochs", "loader_factory"} & set(kwargs)):
            raise ConfigError(f"FineTuning sets {taken[0]} itself. For your own, use a StandardWorkflow.")
        for name, value in (("freeze", freeze), ("update_statistics", update_statistics)):
            if value not in (True, False, None):
                raise ConfigError(f"{name} is True or False, not {value!r}.")
        if head_epochs is not None:
            require_number("fine-tuning", "head_epochs", head_epochs, whole=True)
        weights = None if weights in ("", False) else weights
        backbone = resumed_backbone(_resumed, image_size) if _resumed else open_backbone(weights, image_size)
        channels, self._picture_size = _recipe.channels_of(backbone), backbone.size
        net = backbone.net if _resumed else backbone.net.with_new_head()
        head = _recipe.new_head_of(net).changed(gradient_settings={"learning_rate": head_learning_rate})
        net = net.replace(*(node.changed(gradient_settings={}) for node in net.nodes)).replace(head)

        gd_config = {"optimizer": "adamw"} | as_dict(gd_config, "gd_config")
        decision_config = as_dict(decision_config, "decision_config")
        asked = {
            "learning_rate": gd_config.get("learning_rate"),
            "head_epochs": head_epochs,
            "update_statistics": update_statistics,
            "best_by": decision_config.get("best_by"),
        }
        if _resumed is not None:
            usual = _recipe.of_run(_resumed)
        else:
            usual = _recipe.PLAIN if weights is None else _recipe.for_pretrained(net, gd_config["optimizer"])
        self._choices = usual | {name: value for name, value in asked.items() if value is not None}
        self._freeze, self._updates_statistics = freeze, self._choices["update_statistics"]

        given, loader_config = {"mean": mean, "std": std}, as_dict(loader_config, "loader_config")
        scaled = {name: 255 * values for name, values in _recipe.statistics(backbone, given).items()}
        loader_config["pipeline"] = [*(loader_config.get("pipeline") or ()), {"type": "normalize", **scaled}]
        if "image_size" in keywords_of(loader_class(loader_name)):
            loader_config = {"image_size": backbone.size, "channels": channels} | loader_config
        super().__init__(
            workflow,
            layers=net,
            loader_name=loader_name,
            loader_config=loader_config,
            gd_config=gd_config | {"learning_rate": self._choices["learning_rate"]},
            decision_config=decision_config | {"best_by": self._choices["best_by"]},
            **kwargs,
        )
        how, guess = _recipe.about_pictures(backbone, given)
        self.info("%s", how)
        if guess:
            self.warning("%s", guess)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if self._choices["head_epochs"] is None:  # Only now is the length of the run final.
            self._choices["head_epochs"] = round(_recipe.HEAD_SHARE * (self.decision.max_epochs or 10))
        self._sparing.frozen_epochs = epochs = math.inf if self._freeze else self._choices["head_epochs"]
        super().initialize(device=device, **kwargs)
        self.info("%s", _recipe.about_training(epochs, self.gd_config["learning_rate"]))
        return None

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | ({} if self._choices == _recipe.PLAIN else self._choices)

    def _spare_needless_work(self) -> None:
        super()._spare_needless_work()
        for layer in () if self._updates_statistics else self.forwards:
            if isinstance(layer, BatchNorm):
                layer.link_attrs(self, ("training", "_updates_statistics"))

    def _fit_to_targets(self) -> Any:
        """Arrays and packs come at a size of their own, whatever the loader is told."""
        loader, net = self.loader, self._given_net
        assert net is not None
        raw, served = loader._raw_state_.shape[:2], loader.sample_shape[:2]
        if (
            len(raw) == 2
            and raw != self._picture_size
            and served != picture_shape(net)[:2]
            and not self._has_given_state
        ):
            loader.pipeline.insert(0, Resize(self._picture_size))
            loader.initialize(device=self.device)
        return super()._fit_to_targets()
