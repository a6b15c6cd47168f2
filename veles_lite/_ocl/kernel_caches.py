"""Names a cache folder that keeps kernels from building, since the runtimes' own errors do not."""

import os
import tempfile
from pathlib import Path

_TRIAL_BYTES = 2**20


def cache_trouble() -> str:
    """A clause for an error message, or nothing."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    for folder in map(Path, (os.environ.get("POCL_CACHE_DIR") or usual / "pocl", usual)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
                trial.write(bytes(_TRIAL_BYTES))
                trial.write(b"\0")  # A full disk only shortens the first write.
        except OSError as error:
            setting = "XDG_CACHE_HOME" if folder.is_relative_to(usual) else "POCL_CACHE_DIR"
            return f"; the kernel cache {folder} cannot be written ({error.strerror}), so set {setting}"
    return ""
