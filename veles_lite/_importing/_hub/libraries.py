"""Models that timm or transformers makes.

A library gets the settings and the tensors, never the repository, so it has nothing to run or to unpickle.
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

from veles_lite._importing._examples import batches_of
from veles_lite._importing._hub.repository import Repository
from veles_lite._support.extras import import_extra
from veles_lite._support.text import first_line
from veles_lite.error import BadFormatError, MissingExtraError, UserError
from veles_lite.net import Net

#: Settings that would make a library fetch or open something: kernels, code, or other weights.
_LOADING = re.compile(
    r"^_|_implementation$|auto_map|remote_code|_weights$|checkpoint_path|pretrained(?!_w|_cfg$)"
)
_log = logging.getLogger("veles_lite")


def read_with_library(repository: Repository, config: Mapping[str, Any], example: Any) -> Net:
    name, make = ("timm", _timm_model) if "architecture" in config else ("transformers", _transformers_model)
    repository.weight_files()  # Without them, installing anything is in vain.
    library, torch = _imported(name, f"Importing {repository.label!r}"), sys.modules["torch"]
    from veles_lite._importing._torch import read_module

    size = None if example is None else batches_of(example)[0].shape[2:]
    try:
        with torch.random.fork_rng(devices=[]):
            model, keywords = make(library, _harmless(config), repository, size)
    except UserError:
        raise
    except Exception as error:  # A library may raise anything at a config that it does not expect.
        raise BadFormatError(f"{name} cannot make {repository.label}: {first_line(error)}") from error
    return read_module(model, example, repository.label, keywords)


def _timm_model(timm: Any, config: dict[str, Any], repository: Repository, size: Any) -> tuple[Any, Any]:
    if not timm.is_model(name := str(config["architecture"])):
        raise BadFormatError(f"{repository.label} is a {name!r:.100}, which timm {timm.__version__} lacks.")
    stated = config.get("pretrained_cfg", config)
    channels, *own_size = stated.get("input_size") or [3]
    settings: dict[str, Any] = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    settings |= {"in_chans": channels} | (config.get("model_args") or {})
    overlay = {key: stated[key] for key in ("input_size", "fixed_input_size") if key in stated}
    model = timm.models.model_entrypoint(name.partition(".")[0])(
        pretrained=False, pretrained_cfg_overlay=overlay, **settings
    )
    tensors = _tensors(repository)
    missing, spare = model.load_state_dict(tensors, strict=False)
    _require_fit(repository, missing, spare)
    if size and list(size) != own_size and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=size)
    return model, {}


def _transformers_model(
    transformers: Any, config: dict[str, Any], repository: Repository, size: Any
) -> tuple[Any, Any]:
    if (kind := config.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise BadFormatError(
            f"{repository.label} has the model type {kind!r:.100}, which transformers "
            f"{transformers.__version__} lacks. A repository's own code is never run."
        )
    if config.get("quantization_config"):
        raise BadFormatError(f"{repository.label} is quantised, so cannot be trained.")
    settings = transformers.CONFIG_MAPPING[kind].from_dict(config)
    model_class: Any = getattr(transformers, (settings.architectures or ["AutoModel"])[0], None)
    if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
        model_class = transformers.MODEL_MAPPING[type(settings)]
    with _quiet(transformers.logging):
        model, found = model_class.from_pretrained(
            None, config=settings, state_dict=_tensors(repository), dtype="float32", output_loading_info=True
        )
    missing = sorted(found["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):
        model.pooler, missing = None, []  # It would give noise.
    _require_fit(repository, missing, sorted(found["unexpected_keys"]))
    if hasattr(model, "text_model") and hasattr(model, "vision_model"):
        _log.warning("Of %s, only the half that reads pictures is imported.", repository.label)
        model = model.vision_model
    return model, _for_other_size(model, size)


def _for_other_size(model: Any, size: Any) -> dict[str, bool]:
    own = getattr(getattr(model, "config", None), "image_size", None)
    is_other = size and own and size not in (own, (own, own)) and list(size) != own
    can_adapt = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    return {"interpolate_pos_encoding": True} if is_other and can_adapt else {}


def _harmless(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    for part in (settings.get("backbone"), settings.get("architecture")):
        if isinstance(part, str) and re.search("[/:]", part):
            raise BadFormatError(
                f"The model takes a part from elsewhere, {part!r:.100}, which is not opened."
            )
    return {key: _harmless(value) for key, value in settings.items() if not _LOADING.fullmatch(key)}


def _tensors(repository: Repository) -> dict[str, Any]:
    from safetensors.torch import load_file

    return {name: x for file in repository.checkpoints() for name, x in load_file(file._path).items()}


def _require_fit(repository: Repository, missing: list[str], spare: list[str]) -> None:
    if missing:
        raise BadFormatError(f"{repository.label} lacks {len(missing)} tensors, such as {missing[0]!r}.")
    if spare:
        _log.warning("%s has %d tensors that go unused, such as %r.", repository.label, len(spare), spare[0])


def _imported(library: str, purpose: str) -> Any:
    import_extra("torch", library, purpose)
    try:
        import_torchvision()
        return import_extra(library, library, purpose)
    except (RuntimeError, AttributeError) as error:
        raise MissingExtraError(f"{purpose} needs {library}, which is broken: {first_line(error)}") from error


def import_torchvision() -> None:
    """Both libraries import it. One built for another variant of torch lacks only what they never call."""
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
def _quiet(switches: Any) -> Iterator[None]:
    level, has_bars = switches.get_verbosity(), switches.is_progress_bar_enabled()
    switches.set_verbosity_error()
    switches.disable_progress_bar()
    try:
        yield
    finally:
        switches.set_verbosity(level)
        if has_bars:
            switches.enable_progress_bar()
