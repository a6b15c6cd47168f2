"""One side of a real net's benchmark, in a process of its own, so that its memory and its start are its own.

It answers with a line of JSON: first for a step in which nothing is drawn at random, and then for each number
of steps that it reads.
"""

import json
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.nets import BERT, LEARNING_RATE, MOMENTUM, REAL_CLASSES, Net, Trainer, real_module
from benchmarks.timing import Work


def ours(folder: Path, batch: int, selector: str | None, precision: str) -> tuple[Work, dict[str, Any]]:
    """Return our work and its first step's numbers. The first batch is left in `folder` for PyTorch."""
    import veles_lite
    from veles_lite.backends import OpenCLDevice

    net = veles_lite.import_model(folder / "net.safetensors").with_input_precision(precision)
    (samples,), names = net.inputs.values(), net.source.arrays
    trainer = Trainer(Net(samples.sample_shape, batch, net), OpenCLDevice(selector), REAL_CLASSES, 0)
    del net
    workflow = trainer.workflow
    drawing = [unit for unit in workflow.forwards if unit.TRAITS.identity_in_evaluation]
    for unit in drawing:
        unit.link_attrs(SimpleNamespace(training=False), "training")
    trainer.work.seconds(1)
    first = {"at": time.time(), "logits": workflow.forwards[-1].logits.mem.tolist(), "gradients": {}}
    for unit in drawing:
        unit.link_attrs(workflow.loader, "training")
    for gd in workflow.gds:
        for name, (_, gradient) in gd.parameter_pairs().items():
            first["gradients"][names[f"{gd.layer_name}/{name}"].name] = float(np.linalg.norm(gradient))
    np.savez(folder / "batch.npz", x=workflow.loader.minibatch_data, y=workflow.loader.minibatch_labels)
    assert "torch" not in sys.modules
    return trainer.work, first


def theirs(folder: Path, name: str, mode: str, threads: int, where: str) -> tuple[Work, dict[str, Any]]:
    import torch

    from benchmarks import peer

    torch.set_num_threads(threads)
    device, layout = peer.exact(torch.device(where)), mode if mode in peer.LAYOUTS else "channels-last"
    module, batch = (
        real_module(name).to(device, memory_format=peer.LAYOUTS[layout]),
        np.load(folder / "batch.npz"),
    )
    labels = torch.tensor(batch["y"], device=device).long()
    if name == BERT:
        images = torch.tensor(batch["x"], device=device).long()
    else:
        images = peer.images_for(batch["x"], layout, device)
    for part in module.modules():  # BERT's attention has a dropout of its own.
        part.training = not re.search("Drop|Stochastic|BertSelfAttention", type(part).__name__)
    logits = module(images)
    torch.nn.functional.cross_entropy(logits, labels).backward()
    gradients = {key: p.grad.norm().item() for key, p in module.named_parameters() if p.grad is not None}
    first = {"logits": logits.tolist(), "gradients": gradients}
    model = torch.compile(module.train()) if mode == "torch.compile" else module.train()
    if mode == "autocast":
        model = torch.autocast(where, torch.bfloat16)(model)
    return peer.training_step(model, images, labels, LEARNING_RATE, MOMENTUM), first


def _peak_bytes() -> int:
    """Return this process's peak memory. On Linux, ``ru_maxrss`` would count the parent's too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    side, folder, *arguments = json.loads(sys.argv[1])
    answers, sys.stdout = sys.stdout, sys.stderr  # What a library prints is no answer.
    work, first = {"ours": ours, "theirs": theirs}[side](Path(folder), *arguments)
    print(json.dumps(first), file=answers, flush=True)
    for line in sys.stdin:
        print(
            json.dumps({"seconds": work.seconds(int(line)), "peak": _peak_bytes()}), file=answers, flush=True
        )
