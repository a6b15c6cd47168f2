"""An ONNX file as a net.

`files` reads it, and `programs` puts its nodes in order. `walking` hands them to the builder, but for those
whose inputs are constant, which `folding` computes, and those that `schemas` spells out. `weights` decides
what is learned, and `tying` and `untying` what is shared. `scopes` names the layers, and `ends` settles the
shapes of the inputs.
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
    from veles_lite.importing.onnx import ends, files, programs, tying, untying, walking

    path = Path(path).expanduser()
    try:
        program = programs.Program(files.read_model(path), files.Tensors(path))
        inputs = ends.inputs_of(program, example)
    except BadFormatError as error:
        raise BadFormatError(f"{path} cannot be imported: {error}") from None
    remarks = dict.fromkeys([*untying.untie(program), *tying.tie(program)])
    net = build(
        lambda graph: remarks.update(dict.fromkeys(walking.walk(graph, program, inputs))),
        {end.name: end.sample_shape for end in inputs},
        ends.batch_sizes(inputs),
        program.dtype,
        str(path),
    )
    for remark in remarks:
        logging.getLogger("veles_lite").warning("%s %s", path, remark)
    net = with_types(net, [end.dtype for end in inputs])
    return with_exported(net, program.metadata) if program.producer == "veles_lite" else net


def declared_sample_shape(path: str | os.PathLike[str]) -> tuple[int | None, ...]:
    """That of the file's only input, with None for open sizes. Empty for any other, or a faulty file."""
    import_extra("onnx", "onnx", "Importing an ONNX file")
    from veles_lite.importing.onnx import ends, files, programs

    path = Path(path).expanduser()
    try:
        inputs = programs.Program(files.read_model(path), files.Tensors(path)).inputs
    except BadFormatError:  # Reading it will say why.
        return ()
    return (ends.declared_sizes(inputs[0]) or ())[1:] if len(inputs) == 1 else ()
