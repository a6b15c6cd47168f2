"""The importer of ONNX files.

`files` reads a file, and `programs` puts its nodes in order. `walking` hands each node to the builder, unless
`folding` can compute it from constants or `schemas` spells it out in other operators. `weights` decides which
tensors are learned, and `sharing` which are shared between layers. `scopes` names the layers, and `interface`
settles the shapes of the inputs.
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
    remarks = dict.fromkeys([*sharing.untie(program), *sharing.tie(program)])
    net = build(
        lambda graph: remarks.update(dict.fromkeys(walking.walk(graph, program, inputs))),
        {end.name: end.sample_shape for end in inputs},
        interface.batch_sizes(inputs),
        program.dtype,
        str(path),
    )
    for remark in remarks:
        logging.getLogger("veles_lite").warning("%s %s", path, remark)
    net = with_types(net, [end.dtype for end in inputs])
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
    except BadFormatError:  # Reading it will say why.
        return ()
    return (interface.declared_sizes(inputs[0]) or ())[1:] if len(inputs) == 1 else ()
