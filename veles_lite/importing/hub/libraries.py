"""Importing a hub model by having timm or transformers build its module.

The library gets only the settings and the tensors, never the repository, so it has nothing to run or
unpickle.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from veles_lite.error import BadFormatError, MissingExtraError, UserError
from veles_lite.importing.builder.trials import batches_of
from veles_lite.importing.configs import is_timm_config
from veles_lite.importing.hub.repository import Repository
from veles_lite.net import Net
from veles_lite.pretrained.checkpoints import Checkpoint
from veles_lite.support.extras import import_extra
from veles_lite.support.text import first_line

#: The keys that choose code, kernels or other weights. They are dropped from a config.
_LOADING_KEYS = re.compile(
    r"^_|implementation|auto_map|remote_code|use_kernels|custom_pipelines|pretrained(?!_w|_cfg$)"
    r"|(kernel|fusion|distributed|compile)_config|(^|_)(path|file|files|url)$|^transformers_weights$"
)
#: A value with one of these characters may name a repository, a URL or a file, so it is dropped too.
_LOCATION = re.compile(r"[/:\\]")
#: The keys that name a part of the model, which cannot just be left out.
_PARTS = ("backbone", "architecture")
#: Class names may hold any character, so these keys are kept as they are.
_LABELS = ("id2label", "label2id")
_log = logging.getLogger("veles_lite")


def read_with_library(repository: Repository, config: Mapping[str, Any], example: Any) -> Net:
    """Have timm or transformers build the model's module, and import that."""
    name, make = ("timm", _timm_model) if is_timm_config(config) else ("transformers", _transformers_model)
    label = repository.label
    repository.weight_files()  # Report missing weights before asking the user to install a library.
    library, torch = _import_library(name, f"Importing {label!r}"), sys.modules["torch"]
    from veles_lite.importing.torch import read_module

    settings = _sanitized(config, label)
    _require_known_model(library, settings, label)
    size = None if example is None else batches_of(example)[0].shape[2:]
    checkpoints = repository.checkpoints()
    with _offline():
        try:
            with torch.random.fork_rng(devices=[]):
                model, keywords = make(library, settings, _load_tensors(checkpoints), size, label)
        except UserError:
            raise
        except Exception as error:  # A library may raise anything at a config that it does not expect.
            raise BadFormatError(f"{name} cannot make {label}: {first_line(error)}") from error
        return read_module(model, example, label, keywords)


def _require_known_model(library: Any, config: Mapping[str, Any], label: str) -> None:
    """Refuse a model that its library lacks, before the weights are downloaded."""
    if is_timm_config(config):
        if not library.is_model(name := str(config["architecture"])):
            raise BadFormatError(f"{label} is a {name!r:.100}, which timm {library.__version__} lacks.")
    elif str(kind := config.get("model_type")) not in library.CONFIG_MAPPING:
        raise BadFormatError(
            f"{label} has the model type {kind!r:.100}, which transformers {library.__version__} lacks. "
            "A repository's own code is never run."
        )


def _timm_model(
    timm: Any, config: dict[str, Any], tensors: dict[str, Any], size: Any, label: str
) -> tuple[Any, dict[str, bool]]:
    """Return the module with its weights, and the keywords for its ``forward``."""
    pretrained_cfg = config.get("pretrained_cfg", config)
    channels, *own_size = pretrained_cfg.get("input_size") or [3]
    settings: dict[str, Any] = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    settings |= {"in_chans": channels} | (config.get("model_args") or {})
    overlay = {
        key: pretrained_cfg[key] for key in ("input_size", "fixed_input_size") if key in pretrained_cfg
    }
    model = timm.models.model_entrypoint(config["architecture"].partition(".")[0])(
        pretrained=False, pretrained_cfg_overlay=overlay, **settings
    )
    # transformers saves a model of timm as a part of its wrapper.
    tensors = {name.removeprefix("timm_model."): x for name, x in tensors.items()}
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    _check_tensor_names(label, missing, unexpected)
    if size and list(size) != own_size and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=size)
    return model, {}


def _transformers_model(
    transformers: Any, config: dict[str, Any], tensors: dict[str, Any], size: Any, label: str
) -> tuple[Any, dict[str, bool]]:
    """Return the module with its weights, and the keywords for its ``forward``."""
    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config)
    model_class: Any = getattr(transformers, (settings.architectures or ["AutoModel"])[0], None)
    if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
        model_class = transformers.MODEL_MAPPING[type(settings)]
    with _quiet(transformers.logging):
        model, found = model_class.from_pretrained(
            None, config=settings, state_dict=tensors, dtype="float32", output_loading_info=True
        )
    missing = sorted(found["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):
        model.pooler, missing = None, []  # Without weights, the pooler would give noise.
    _check_tensor_names(label, missing, sorted(found["unexpected_keys"]))
    if hasattr(model, "text_model") and hasattr(model, "vision_model"):
        _log.warning("Of %s, only the half that reads images is imported.", label)
        model = model.vision_model
    return model, _keywords_for_size(model, size)


def _keywords_for_size(model: Any, size: Any) -> dict[str, bool]:
    """Return the keywords with which a model takes images of another `size` than its config has."""
    own = getattr(getattr(model, "config", None), "image_size", None)
    is_other = size and own and size not in (own, (own, own)) and list(size) != own
    can_adapt = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    return {"interpolate_pos_encoding": True} if is_other and can_adapt else {}


def _sanitized(settings: Any, label: str) -> Any:
    """Return `settings` without the entries, at any depth, that may make a library fetch or open a file."""
    if isinstance(settings, list):
        return [_sanitized(item, label) for item in settings]
    if not isinstance(settings, Mapping):
        return settings
    if settings.get("quantization_config"):
        raise BadFormatError(f"{label} is quantised, so it cannot be trained.")
    for key in _PARTS:
        if _names_a_location(part := settings.get(key)):
            raise BadFormatError(f"{label} takes a part from elsewhere, {part!r:.100}, which is not opened.")
    return {
        key: value if key in _LABELS else _sanitized(value, label)
        for key, value in settings.items()
        if not (_LOADING_KEYS.search(key) or _names_a_location(value))
    }


def _names_a_location(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_names_a_location, value))
    return isinstance(value, str) and bool(_LOCATION.search(value))


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Keep the library off the hub. Some models ask it for kernels or configs whatever their settings say."""
    constants: Any = getattr(sys.modules.get("huggingface_hub"), "constants", None)
    if constants is None:
        yield
        return
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _load_tensors(checkpoints: list[Checkpoint]) -> dict[str, Any]:
    from safetensors.torch import load_file

    return {name: x for file in checkpoints for name, x in load_file(file.path).items()}


def _check_tensor_names(label: str, missing: list[str], unexpected: list[str]) -> None:
    if missing:
        raise BadFormatError(f"{label} lacks {len(missing)} tensors, such as {missing[0]!r}.")
    if unexpected := [name for name in unexpected if not name.endswith("num_batches_tracked")]:
        _log.warning("%s has %d tensors that go unused, such as %r.", label, len(unexpected), unexpected[0])


def _import_library(library: str, purpose: str) -> Any:
    import_extra("torch", library, purpose)
    try:
        import_torchvision()
        return import_extra(library, library, purpose)
    except (RuntimeError, AttributeError) as error:
        raise MissingExtraError(f"{purpose} needs {library}, which is broken: {first_line(error)}") from error


def import_torchvision() -> None:
    """Import torchvision, which both libraries need, even if it was built for another torch.

    Such a build fails to import because two compiled detection operators are missing. Building a model does
    not call them, so they are declared without an implementation.
    """
    try:
        with contextlib.suppress(ImportError):
            importlib.import_module("torchvision")
    except RuntimeError:
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]
        for name in ("nms", "qnms"):
            sys.modules["torch"].library.define(
                f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor"
            )
        importlib.import_module("torchvision")


@contextlib.contextmanager
def _quiet(library_logging: Any) -> Iterator[None]:
    level, has_bars = library_logging.get_verbosity(), library_logging.is_progress_bar_enabled()
    library_logging.set_verbosity_error()
    library_logging.disable_progress_bar()
    try:
        yield
    finally:
        library_logging.set_verbosity(level)
        if has_bars:
            library_logging.enable_progress_bar()
