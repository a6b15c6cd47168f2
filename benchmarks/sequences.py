"""A training step of a recurrent net against PyTorch's, and how ours grows with the number of steps."""

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks import peer
from benchmarks.nets import LEARNING_RATE, MOMENTUM, Net, Trainer
from benchmarks.timing import Row, compare, time_rounds
from veles_lite.backends import OpenCLDevice

_BATCH, _STEPS, _CHANNELS, _UNITS, _CLASSES = 64, 128, 32, 128, 10
_TARGETS = {"lstm": 1.8, "gru": 3.0}
_LONGER = 10


class Classifier(torch.nn.Module):
    """A dense layer on the last state, with the weights of our units."""

    def __init__(self, kind: str, layer: Any, head: Any, batch_first: bool = True) -> None:
        super().__init__()
        channels, units = layer.weights.shape[1], layer.recurrent_weights.shape[1]
        options = {"batch_first": batch_first, "bidirectional": layer.bidirectional}
        self.recurrent = getattr(torch.nn, kind.upper())(channels, units, **options)
        self.head = torch.nn.Linear(*head.weights.shape[::-1])
        self.to(getattr(torch, layer.weights.dtype.name))
        for module, unit in ((self.recurrent, layer), (self.head, head)):
            names = (name for name in unit.PARAMETERS if getattr(unit, name))
            module.load_state_dict(
                {unit.in_pytorch(n).name: torch.tensor(getattr(unit, n).mem) for n in names}
            )

    def forward(self, x: Any) -> torch.Tensor:
        state = self.recurrent(x)[1]
        return self.head(torch.cat(list(state[0] if isinstance(state, tuple) else state), 1))


def rows(device: OpenCLDevice) -> Iterator[Row]:
    for kind, target in _TARGETS.items():
        (trainer, held), (longer, held_for_longer) = (
            _trainer(kind, n * _STEPS, device) for n in (1, _LONGER)
        )
        workflow, where = trainer.workflow, peer.torch_device(device)
        modules = {
            mode: Classifier(kind, *workflow.forwards, mode == "batch first").to(where)
            for mode in ("batch first", "steps first")
        }
        trainer.work.seconds(1)
        x, labels = (
            torch.tensor(np.array(array), device=where)
            for array in (workflow.loader.minibatch_data, workflow.loader.minibatch_labels)
        )
        peers = {}
        for mode, module in modules.items():
            batch = x if mode == "batch first" else x.transpose(0, 1).contiguous()
            peers[mode] = peer.training_step(module, batch, labels.long(), LEARNING_RATE, MOMENTUM)
            peer.require_agreement(f"{kind}, {mode}", workflow.forwards[-1].logits, peers[mode].step().cpu())
            gradient = module.recurrent.weight_hh_l0.grad.cpu()
            peer.require_agreement(f"{kind}, {mode}", workflow.gds[0].gradient_recurrent_weights, gradient)
        name = f"{kind.upper()}, {_BATCH}x{_STEPS}x{_CHANNELS} to {_UNITS}"
        flops = sum(unit.work()[0] for unit in (*workflow.forwards, *workflow.gds))
        row = compare(name, trainer.work, peers, target=target, flops=flops, rounds=11, round_seconds=0.3)
        times = time_rounds({"short": trainer.work, "long": longer.work}, round_seconds=0.3)
        slower = statistics.median(long / short for short, long in zip(*times.values(), strict=True))
        row.note = (
            f"With {_LONGER} times the steps: {slower:.1f} times the time, "
            f"and {held_for_longer / held:.1f} times the {held / 2**20:.0f} MiB of arrays"
        )
        yield row


def _trainer(kind: str, steps: int, device: OpenCLDevice) -> tuple[Trainer, int]:
    """Return a trainer, and the bytes of all its arrays on the device."""
    before = {id(mirror): mirror for mirror in device.shared.mirrors}
    net = Net(
        (steps, _CHANNELS), _BATCH, [{"type": kind, "output_sample_shape": _UNITS}, {"type": "softmax"}]
    )
    trainer = Trainer(net, device, _CLASSES, 0, layout="NTC")
    return trainer, sum(each.host.nbytes for each in device.shared.mirrors if id(each) not in before)
