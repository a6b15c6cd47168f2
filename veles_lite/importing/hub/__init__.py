"""Models on the hub, and local folders with the same files. No code in them is run, and nothing unpickled."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from veles_lite.error import BadFormatError
from veles_lite.importing.configs import Stated, stated_in
from veles_lite.importing.hub import libraries, resnets
from veles_lite.importing.hub.repository import CONFIG, Repository
from veles_lite.importing.onnx import declared_sample_shape, read_onnx
from veles_lite.importing.signatures import with_stated
from veles_lite.net import Net
from veles_lite.pretrained.checkpoints import Checkpoint
from veles_lite.pretrained.finding import MODEL_FILE, hub_name
from veles_lite.snapshots.container import BEST, LAST, checksum_of

_BARE_SIZE = (224, 224)
#: Weights without a config tell nothing of their images, and a ResNet's last dense layer gives logits.
_BARE = Stated(meaning="logits", has_head=None)


def is_repository(source: Any) -> bool:
    """Whether `source` is a hub name, or the folder of somebody else's model. It asks no server."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    if not path.is_dir():
        return not path.exists() and hub_name(source) is not None
    if any(checksum_of(path / name) for name in (BEST, LAST, MODEL_FILE)):
        return False
    return any(any(path.glob(name)) for name in (CONFIG, MODEL_FILE, "*.onnx", "onnx/*.onnx"))


def read_repository(source: str | os.PathLike[str], example: Any = None) -> Net:
    repository = Repository(source)
    config = repository.settings(CONFIG)
    processor = repository.image_processor()
    stated = stated_in(config, processor, repository.label)
    if not processor and "architecture" not in config and (stated.size or "num_channels" in config):
        repository.require_listing()
    try:
        return with_stated(_read(repository, config, stated, example), stated)
    except BadFormatError as error:
        if stated.input.refusal is None or example is not None:
            raise
        raise BadFormatError(f"{error}\n{stated.input.refusal}") from error  # So its size is only a guess.


def _read(repository: Repository, config: dict[str, Any], stated: Stated, example: Any) -> Net:
    batch = stated.example() if example is None else example
    if MODEL_FILE in repository.files and (form := resnets.form_in(config)) is not None:
        checkpoint = Checkpoint(repository.fetch(MODEL_FILE), repository.label)
        return resnets.read_resnet(checkpoint, form, batch, _BARE_SIZE)
    if (file := repository.onnx_file()) is not None:
        knows_better = stated.input.refusal and None not in (declared_sample_shape(file) or (None,))
        return read_onnx(file, example if knows_better else batch)
    if config:
        return libraries.read_with_library(repository, config, batch)
    if MODEL_FILE in repository.files:
        return read_bare_resnet(repository.fetch(MODEL_FILE), example)
    raise BadFormatError(f"{repository.label} has neither a {CONFIG} nor an .onnx file, so is no model.")


def read_bare_resnet(path: str | os.PathLike[str], example: Any = None) -> Net:
    """The ResNet whose ``state_dict`` a safetensors file holds, at 224 x 224 unless given `example`."""
    checkpoint = Checkpoint(Path(path).expanduser(), str(path))
    net = resnets.read_resnet(checkpoint, resnets.form_of(checkpoint), example, _BARE_SIZE)
    return with_stated(net, _BARE)
