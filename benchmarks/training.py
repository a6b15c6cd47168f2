"""A training step against PyTorch's fastest mode. Ours includes its loader; PyTorch's batch lies ready."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks import peer
from benchmarks.nets import LEARNING_RATE, MOMENTUM, NETS, Trainer
from benchmarks.timing import Row, compare
from veles_lite.backends import Device, NumpyDevice

TARGETS = {"mlp": 1.5, "lenet": 1.6, "cifar_quick": 1.2, "vgg6": 1.7, "resnet18": 1.2}
TARGETS |= {"strided": 1.6, "separable": 2.0}
_NUMPY_TARGET = 0.2


def rows(device: Device, nets: list[str] | None = None, compiled: bool = True) -> Iterator[Row]:
    for name in nets or NETS:
        yield _row(name, device, compiled, TARGETS.get(name))
    if "lenet" in (nets or NETS):
        yield _row("lenet", NumpyDevice(), compiled, _NUMPY_TARGET)


def _row(name: str, device: Device, compiled: bool, target: float | None) -> Row:
    trainer, where = Trainer(NETS[name], device), peer.torch_device(device)
    workflow = trainer.workflow
    modes = {layout: (layout, peer.build(workflow, layout).to(where)) for layout in peer.LAYOUTS}
    if compiled:
        torch.compiler.reset()
        modes["torch.compile"] = (
            "channels-last",
            torch.compile(peer.build(workflow, "channels-last").to(where)),
        )

    trainer.work.seconds(1)
    images, labels = np.array(workflow.loader.minibatch_data), np.array(workflow.loader.minibatch_labels)
    # The norms are the same in every layout, and the first layer's depends on the whole backward pass.
    gradients = [np.linalg.norm(gd.gradient_weights) for gd in workflow.gds if gd.gradient_weights]
    peers = {}
    for mode, (layout, model) in modes.items():
        batch = peer.images_for(images, layout, where), torch.tensor(labels, device=where).long()
        peers[mode] = peer.training_step(model, *batch, LEARNING_RATE, MOMENTUM)
        peer.require_agreement(
            f"{name}, logits in {mode}", workflow.forwards[-1].logits, peers[mode].step().cpu()
        )
        theirs = [p.grad.norm().item() for key, p in model.named_parameters() if key.endswith("weight")]
        peer.require_agreement(f"{name}, gradients in {mode}", gradients, theirs)
    flops = sum(unit.work()[0] for unit in (*workflow.forwards, *workflow.gds))
    title = f"Training {name}" + (" on NumPy" if device.backend == "numpy" else "")
    return compare(title, trainer.work, peers, target=target, flops=flops, rounds=9)
