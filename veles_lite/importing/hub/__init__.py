"""The importer of models on the Hugging Face Hub, and of local folders with the same files.

It never runs a repository's code, and never unpickles its files.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from veles_lite.error import BadFormatError
from veles_lite.importing.configs import ModelConfig, read_config
from veles_lite.importing.hub import libraries, resnets
from veles_lite.importing.hub.repository import CONFIG, Repository
from veles_lite.importing.onnx import declared_sample_shape, read_onnx
from veles_lite.importing.signatures import with_config
from veles_lite.net import Net
from veles_lite.pretrained.checkpoints import Checkpoint
from veles_lite.pretrained.finding import MODEL_FILE, hub_name
from veles_lite.snapshots.container import BEST, LAST, checksum_of

_BARE_SIZE = (224, 224)
#: Weights without a config tell nothing of their images, and a ResNet's last dense layer gives logits.
_BARE = ModelConfig(meaning="logits", has_head=None)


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
    stated = read_config(config, processor, repository.label)
    if not processor and "architecture" not in config and (stated.size or "num_channels" in config):
        repository.require_listing()
    try:
        return with_config(_read(repository, config, stated, example), stated)
    except BadFormatError as error:
        if stated.input.refusal is None or example is not None:
            raise
        raise BadFormatError(f"{error}\n{stated.input.refusal}") from error  # The size was only a guess.


def _read(repository: Repository, config: dict[str, Any], stated: ModelConfig, example: Any) -> Net:
    """Import the model in the first way that applies: as a plain ResNet, from ONNX, or by its library."""
    batch = stated.example() if example is None else example
    if MODEL_FILE in repository.files and (form := resnets.form_in(config)) is not None:
        checkpoint = Checkpoint(repository.fetch(MODEL_FILE), repository.label)
        return resnets.read_resnet(checkpoint, form, batch, _BARE_SIZE)
    if (file := repository.onnx_file()) is not None:
        has_own_size = stated.input.refusal and None not in (declared_sample_shape(file) or (None,))
        return read_onnx(file, example if has_own_size else batch)
    if config:
        return libraries.read_with_library(repository, config, batch)
    if MODEL_FILE in repository.files:
        return read_bare_resnet(repository.fetch(MODEL_FILE), example)
    raise BadFormatError(f"{repository.label} has neither a {CONFIG} nor an .onnx file, so is no model.")


def read_bare_resnet(path: str | os.PathLike[str], example: Any = None) -> Net:
    """Return the ResNet whose ``state_dict`` a safetensors file holds, at 224 x 224 by default."""
    checkpoint = Checkpoint(Path(path).expanduser(), str(path))
    net = resnets.read_resnet(checkpoint, resnets.form_of(checkpoint), example, _BARE_SIZE)
    return with_config(net, _BARE)
