"""Finding a file of weights by its path or its hub name."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from pathlib import Path
from typing import Any

from veles_lite.error import ConfigError, LoaderError
from veles_lite.snapshots.container import BEST, LAST, checksum_of
from veles_lite.support.extras import import_extra
from veles_lite.support.spelling import nearest_hint

MODEL_FILE, CONFIG = "model.safetensors", "config.json"
_HUB_NAME = re.compile(r"(?P<repo_id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def find_weights(source: str | os.PathLike[str]) -> Path:
    """Return the file of weights for a path, a folder or a hub name. A hub model is downloaded."""
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"Pretrained weights come from a path or a hub name, not from {source!r}.")
    path = Path(source).expanduser()
    file = path / (BEST if (path / BEST).is_file() else MODEL_FILE) if path.is_dir() else path
    if file.is_file():
        return file
    if name := hub_name(source):
        announce(**name.groupdict())
        return download(**name.groupdict())
    neighbours = [str(other) for other in file.parent.glob("*.safetensors")]
    hint = nearest_hint(file, neighbours) if neighbours else "A hub name has the form 'owner/model'."
    raise LoaderError(f"There is no file of weights {file}. {hint}")


def is_repository(source: Any) -> bool:
    """Whether `source` is a hub name, or a folder with a hub model's files. No server is asked."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    if not path.is_dir():
        return not path.exists() and hub_name(source) is not None
    if any(checksum_of(path / name) for name in (BEST, LAST, MODEL_FILE)):  # Only snapshots have one.
        return False
    return any(any(path.glob(name)) for name in (CONFIG, MODEL_FILE, "*.onnx", "onnx/*.onnx"))


def hub_name(source: object) -> re.Match[str] | None:
    """Return the parts of `source` if it is a hub name, or None.

    A mistyped path should not go to the hub. So a name does not count if its owner is a local folder, or if
    it ends like a model's file.
    """
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or (path := Path(name[0])).parent.is_dir():
        return None
    return None if path.suffix in (".safetensors", ".onnx", *PICKLE_SUFFIXES) else name


def hub_library(repo_id: str) -> Any:
    purpose = f"There is no file or folder {repo_id}. Loading a model of that name from the hub"
    return import_extra("huggingface_hub", "hub", purpose)


def announce(repo_id: str, revision: str | None) -> None:
    """Log that a name goes to the hub, since it may be a mistyped path. Warn if the model is not cached."""
    hub, level = hub_library(repo_id), logging.WARNING
    with contextlib.suppress(Exception):  # A name that the client rejects is reported when it is fetched.
        files = (MODEL_FILE, f"{MODEL_FILE}.index.json", "model.onnx", "onnx/model.onnx")
        if any(isinstance(hub.try_to_load_from_cache(repo_id, x, revision=revision), str) for x in files):
            level = logging.INFO
    how = "comes from the hub or its cache" if level == logging.INFO else "has to be downloaded from the hub"
    logging.getLogger("veles_lite").log(level, "%s is no local file or folder, so it %s.", repo_id, how)


def hub_failure(what: str, repo_id: str, *errors: BaseException | None) -> LoaderError:
    """Return the error to raise when the client's `errors` kept the hub from giving `what`."""
    # The first line of a client's error is only a status. The reason is further down, or in its cause.
    lines = "\n".join(f"{each}\n{each.__cause__ or ''}" for each in errors if each).splitlines()
    cause = "\n  ".join(dict.fromkeys(filter(None, lines))) or type(errors[0]).__name__
    return LoaderError(
        f"There is no file or folder {repo_id}, and the hub did not give {what} of {repo_id!r}: {cause}"
    )


def download(repo_id: str, revision: str | None, file: str = MODEL_FILE) -> Path:
    hub = hub_library(repo_id)
    try:
        return Path(hub.hf_hub_download(repo_id, file, revision=revision))
    except Exception as error:  # The hub's errors share no base with those of its HTTP client.
        raise hub_failure(file, repo_id, error) from error


def require_extra(source: object) -> None:
    """Report a missing hub client at once, and not after the data is decoded and kernels are compiled."""
    if name := hub_name(source):
        hub_library(name["repo_id"])
