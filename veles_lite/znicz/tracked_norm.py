"""Instance normalisation that keeps running statistics, as PyTorch's does with ``track_running_stats``."""

from __future__ import annotations

from typing import Any

import numpy as np

from veles_lite.backends import Device
from veles_lite.memory import Array
from veles_lite.net.layer import Scaling, inherited_traits
from veles_lite.net.node import Node
from veles_lite.net.onnx import Builder, Port, natural
from veles_lite.support.ranges import require_number
from veles_lite.workflow import Workflow
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.group_norm import GDGroupNorm, InstanceNorm


class TrackedInstanceNorm(InstanceNorm):
    """In training, each sample is standardised on its own. Otherwise the running statistics are used.

    They move towards the mean over the minibatch of the samples' statistics, by the fraction `momentum`.
    """

    MAPPING = "tracked_instance_norm"
    STATE = ("running_mean", "running_var")
    TRAITS = inherited_traits()
    TRAINING_SETTINGS = ("momentum", "frozen")

    def __init__(
        self, workflow: Workflow | None, *, momentum: float = 0.1, frozen: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(workflow, **kwargs)
        require_number(self, "momentum", momentum, 0, 1)
        self.momentum, self.frozen = float(momentum), frozen
        self.running_mean, self.running_var = Array(), Array()

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate_parameter("running_mean", self._grouping.parameter_shape, "constant", 0)
        self.allocate_parameter("running_var", self._grouping.parameter_shape, "constant", 1)
        return None

    def numpy_run(self) -> None:
        self._is_measured = bool(self.training) and not self.frozen
        if self._is_measured:
            x = self.input.mem.reshape(len(self.input), -1, self.running_mean.size)[: self.current_batch_size]
            self._track(x.mean(1, np.float64), x.var(1, np.float64))
        self._normalise()

    def ocl_init(self) -> None:
        super().ocl_init()
        channels = self.running_mean.size
        self.track_ = self.get_kernel("track_moments").spread(channels, len(self.input))
        self.recall_ = self.get_kernel("recall_sample_moments").spread(len(self.input) * channels)

    def ocl_run(self) -> None:
        self._is_measured = bool(self.training) and not self.frozen
        running, samples = (self.running_mean, self.running_var), self.current_batch_size
        if not self._is_measured:
            self.recall_(*running, self._statistics)
        else:
            self.measure_(self.input, self.parts_)
            self.merge_channels_(self.parts_, self._statistics)
            if self.peers.size > 1:
                self._track(*np.moveaxis(self._statistics.mem[:samples].astype(np.float64), 1, 0))
            elif samples:
                self.track_(self._statistics, *running, self.momentum, samples)
        self.merge_groups_(self._statistics, self.epsilon)
        self._normalise()

    def _normalise(self) -> None:
        if self.device.backend == "ocl":
            self.normalise_(
                self.input, self._statistics, self.weights or None, self.bias or None, self.output
            )
        elif self._is_measured:
            super().numpy_run()
        else:
            scale, shift = self._scale_and_shift(self.get_state())
            x = self._grouping.by_parameter(self.input.mem)
            self.output.assign((x * scale + shift).reshape(self.output.shape))

    recompute = _normalise

    def _track(self, means: np.ndarray, variances: np.ndarray) -> None:
        """Move the running statistics by those of each sample, over all processes."""
        own = len(means), means.sum(0), variances.sum(0)
        count, *sums = map(sum, zip(*self.peers.gather(own) if self.peers.size > 1 else [own], strict=True))
        if count:
            pixels = self._grouping.shape[0]
            news = sums[0] / count, sums[1] / count * pixels / (pixels - 1)
            for running, new in zip((self.running_mean, self.running_var), news, strict=True):
                running.assign(running.mem + self.momentum * (new - running.mem))

    def _scale_and_shift(self, state: Any) -> tuple[np.ndarray, np.ndarray]:
        scale = state.get("weights", 1) / np.sqrt(state["running_var"].astype(np.float64) + self.epsilon)
        return scale, state.get("bias", 0) - state["running_mean"] * scale

    def as_scaling(self, node: Node) -> Scaling | None:
        return Scaling(*self._scale_and_shift(node.state), Activation().settings) if node.state else None

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        scale, shift = self._scale_and_shift(self.get_state())
        return self.output_port(graph.node("Add", graph.node("Mul", natural(graph, x), scale), shift))


class GDTrackedInstanceNorm(GDGroupNorm):
    """The gradients of `TrackedInstanceNorm`, by whichever statistics that used."""

    MAPPING = ("tracked_instance_norm",)  # type: ignore[assignment]
    FORWARD_ATTRS = ("_statistics", "_is_measured", "running_mean", "running_var")  # type: ignore[assignment]

    running_mean: Array
    running_var: Array

    def _standardised(self) -> tuple[np.ndarray, np.ndarray]:
        if self._is_measured:
            return super()._standardised()
        inverse = 1 / np.sqrt(self.running_var.mem.astype(np.float64) + self.epsilon)[:, None]
        x = self.input.mem.reshape(-1, *self._grouping.shape)
        return (x - self.running_mean.mem[:, None]) * inverse, inverse
