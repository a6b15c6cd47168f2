"""The importer of PyTorch modules, which works through ``torch.export``.

`tracing` exports the module as a *program*, which is a graph of PyTorch's operators. The net follows the
program of evaluation mode, into which `randomness` copies dropout and stochastic depth from the program of
training mode. `walking` then hands each operator to its translator in `operators`.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from veles_lite.error import BadFormatError
from veles_lite.importing.builder import trials
from veles_lite.importing.builder.trials import batches_of
from veles_lite.importing.configs import config_of_module
from veles_lite.importing.signatures import with_config, with_types
from veles_lite.importing.torch.randomness import add_random_layers, training_graph
from veles_lite.importing.torch.tracing import Tracer, without_writes_through_views
from veles_lite.importing.torch.walking import State, read_program
from veles_lite.net import Net
from veles_lite.support.remedies import code, remedy


def read_module(
    module: Any, example: Any, label: str | None = None, keywords: Mapping[str, Any] | None = None
) -> Net:
    """Return the net of `module`. `label` names it in messages, and `keywords` go to its ``forward``."""
    label = label or type(module).__name__
    config = config_of_module(module, label)
    if example is None and (example := config.example()) is None:
        advice = remedy(
            "Give an example, as in {}.",
            code("import_model(model, torch.zeros(1, 3, 224, 224))"),
            otherwise="Export it to an ONNX file for inputs of one size, and give that.",
        )
        raise BadFormatError(f"{label} does not tell the shape of its input. {advice}")
    tracer = Tracer(module, batches := batches_of(example), keywords or {}, label)
    programs = tracer.evaluation_programs()
    training = training_graph(tracer)
    for size, program in programs.items():
        add_random_layers(program, training, tracer)
        programs[size] = without_writes_through_views(program, tracer)
    with tracer.in_mode(training=False):
        state = State(module, tracer.dtype)
        net = trials.build(
            lambda graph: read_program(graph, programs[graph.batch_size], state),
            dict(zip(tracer.input_names, (batch.shape[1:] for batch in batches), strict=True)),
            list(programs),
            np.float64 if tracer.dtype == torch.float64 else np.float32,
            label,
        )
    for warning in tracer.warnings:
        logging.getLogger("veles_lite").warning("%s %s", label, warning)
    dtypes = [net.dtype if batch.dtype.kind == "f" else batch.dtype for batch in batches]
    return with_config(with_types(net.changed(net.source.changed(aliases=state.aliases)), dtypes), config)
