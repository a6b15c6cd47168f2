"""The importer of ONNX files.

Its modules do these parts of the work, roughly in this order:

- `files` reads the file and its tensors, and `programs` checks and sorts its nodes.
- `scopes` finds a name for each node, and `interface` finds the shapes and types of the inputs.
- `sharing` works out which layers share their weights, and `weights` which tensors are learned.
- `walking` hands each node to the builder. A node with only constant inputs is computed by `folding` instead,
  and an operator without a reader is expanded into simpler ones by `schemas`.
"""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from veles_lite.error import BadFormatError
from veles_lite.importing.signatures import with_exported, with_types
from veles_lite.net import Net
from veles_lite.support.extras import import_extra


def read_onnx(path: str | os.PathLike[str], example: Any = None) -> Net:
    import_extra("onnx", "onnx", "Importing an ONNX file")
    from veles_lite.importing.builder.trials import build
    from veles_lite.importing.onnx import files, interface, programs, sharing, walking

    path = Path(path).expanduser()
    try:
        program = programs.Program(files.read_model(path), files.Tensors(path))
        inputs = interface.inputs_of(program, example)
    except BadFormatError as error:
        raise BadFormatError(f"{path} cannot be imported: {error}") from None
    warnings = dict.fromkeys([*sharing.untie(program), *sharing.tie(program)])
    net = build(
        lambda graph: warnings.update(dict.fromkeys(walking.walk(graph, program, inputs))),
        {each.name: each.sample_shape for each in inputs},
        interface.batch_sizes(inputs),
        program.dtype,
        str(path),
    )
    for warning in warnings:
        logging.getLogger("veles_lite").warning("%s %s", path, warning)
    net = with_types(net, [each.dtype for each in inputs])
    return with_exported(net, program.metadata) if program.producer == "veles_lite" else net


def declared_sample_shape(path: str | os.PathLike[str]) -> tuple[int | None, ...]:
    """Return the sample shape of the file's only input, with None for open sizes.

    The result is empty if the file has several inputs or cannot be read.
    """
    import_extra("onnx", "onnx", "Importing an ONNX file")
    from veles_lite.importing.onnx import files, interface, programs

    path = Path(path).expanduser()
    try:
        inputs = programs.Program(files.read_model(path), files.Tensors(path)).inputs
    except BadFormatError:  # The import itself will report the error.
        return ()
    return (interface.declared_sizes(inputs[0]) or ())[1:] if len(inputs) == 1 else ()
