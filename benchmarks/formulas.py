"""Standalone activations and a learned Swish, forward plus backward, against PyTorch's fastest mode."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks import peer
from benchmarks.timing import Row, Work, compare
from veles_lite.backends import Device
from veles_lite.memory import Array
from veles_lite.znicz.layer_types import forward_class, gradient_class

_SHAPE = (16, 28, 28, 96)


def rows(device: Device, compiled: bool = True) -> Iterator[Row]:
    yield _row(device, compiled, "Sigmoid", torch.sigmoid, "activation_sigmoid")
    yield _row(device, compiled, "Tanh", torch.tanh, "activation_tanh", alpha=1, beta=1)
    yield _row(device, compiled, "SiLU", functional.silu, "activation_silu")
    yield _row(device, compiled, "GELU", functional.gelu, "activation_gelu")
    swish = {"formula": "x * sigmoid(beta * x)", "parameters": {"beta": 0.9}}
    yield _row(
        device, compiled, "Learned Swish", lambda x, beta: x * (beta * x).sigmoid(), "expression", **swish
    )


def _row(
    device: Device,
    compiled: bool,
    title: str,
    function: Callable[..., torch.Tensor],
    kind: str,
    **settings: Any,
) -> Row:
    name = f"{title}, {'x'.join(map(str, _SHAPE))}"
    images, errors = np.random.default_rng(0).standard_normal((2, *_SHAPE), np.float32)
    forward = forward_class(kind)(None, **settings)
    forward.input = Array(images.copy())
    backward = gradient_class(kind)(None, apply_gradient=False).link_forward(forward)
    backward.err_output = Array(errors.copy())
    for unit in (forward, backward):
        unit.initialize(device=device)
    ours = Work(lambda: (forward.run(), backward.run()), device.sync)
    ours.seconds(1)

    torch.compiler.reset()
    modes = {"eager": function} | ({"torch.compile": torch.compile(function)} if compiled else {})
    given = [images, errors, *(getattr(forward, key).mem for key in settings.get("parameters", ()))]
    peers = {}
    for mode, layer in modes.items():
        peers[mode] = peer.both_ways(
            layer, *(torch.tensor(x, device=peer.torch_device(device)) for x in given)
        )
        results = forward.output, backward.err_input, *backward.arrays_to_sum()
        for own, theirs in zip(results, peers[mode].step(), strict=True):
            peer.require_agreement(f"{name} in {mode}", own, theirs.detach().cpu())
    moved = forward.work()[1] + backward.work()[1]
    return compare(name, ours, peers, bytes_moved=moved, rounds=11, round_seconds=0.05)
