"""The importer of models on the Hugging Face Hub, and of local folders with the same files.

A model is imported in the first of these four ways that applies:

1. If the config describes a plain ResNet, `resnets` builds it from ``model.safetensors``, without PyTorch.
2. If there is an ONNX file, that is imported.
3. If there is a config, `libraries` has timm or transformers build the module, and that is imported.
4. A ``model.safetensors`` without a config is taken for a plain ResNet.

None of them runs a repository's code or unpickles its files.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from veles_lite.error import BadFormatError
from veles_lite.importing.configs import ModelConfig, is_timm_config, read_config
from veles_lite.importing.hub import libraries, resnets
from veles_lite.importing.hub.repository import Repository
from veles_lite.importing.onnx import declared_sample_shape, read_onnx
from veles_lite.importing.signatures import with_config
from veles_lite.net import Net
from veles_lite.pretrained.checkpoints import Checkpoint
from veles_lite.pretrained.finding import CONFIG, MODEL_FILE

_DEFAULT_SIZE = (224, 224)
#: Weights without a config tell nothing of their images, and a ResNet's last dense layer gives logits.
_WITHOUT_CONFIG = ModelConfig(meaning="logits", has_head=None)


def read_repository(source: str | os.PathLike[str], example: Any = None) -> Net:
    """Import a hub model or a model's folder, with the signature that its config gives."""
    repository = Repository(source)
    config = repository.settings(CONFIG)
    processor = repository.image_processor()
    model_config = read_config(config, processor, repository.label)
    # timm keeps its preprocessing in the config, and transformers in a file of its own. If the hub is out of
    # reach, that file may just be missing from the cache, and images would be prepared wrongly without it.
    takes_images = model_config.size or "num_channels" in config
    if takes_images and not processor and not is_timm_config(config):
        repository.require_listing()
    try:
        return with_config(_read_net(repository, config, model_config, example), model_config)
    except BadFormatError as error:
        if model_config.input.refusal is None or example is not None:
            raise
        # With unsupported preprocessing the image size was only a guess, which may be what failed.
        raise BadFormatError(f"{error}\n{model_config.input.refusal}") from error


def _read_net(repository: Repository, config: dict[str, Any], model_config: ModelConfig, example: Any) -> Net:
    """Import the model in the first way that applies, in the order that this module's docstring gives."""
    batch = model_config.example() if example is None else example
    if MODEL_FILE in repository.files and (variant := resnets.variant_in_config(config)) is not None:
        checkpoint = Checkpoint(repository.fetch(MODEL_FILE), repository.label)
        return resnets.read_resnet(checkpoint, variant, batch, _DEFAULT_SIZE)
    if (file := repository.onnx_file()) is not None:
        if model_config.input.refusal and (shape := declared_sample_shape(file)) and None not in shape:
            return read_onnx(file, example)  # The file's own size is better than the guessed one.
        return read_onnx(file, batch)
    if config:
        return libraries.read_with_library(repository, config, batch)
    if MODEL_FILE in repository.files:
        return read_bare_resnet(repository.fetch(MODEL_FILE), example)
    raise BadFormatError(
        f"{repository.label} has neither a {CONFIG} nor an .onnx file, so it is not a model."
    )


def read_bare_resnet(path: str | os.PathLike[str], example: Any = None) -> Net:
    """Return the ResNet whose ``state_dict`` a safetensors file holds, at 224 x 224 by default."""
    checkpoint = Checkpoint(Path(path).expanduser(), str(path))
    net = resnets.read_resnet(checkpoint, resnets.variant_of_weights(checkpoint), example, _DEFAULT_SIZE)
    return with_config(net, _WITHOUT_CONFIG)
