"""The example that settles the sizes which a source leaves open."""

from __future__ import annotations

from typing import Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.net.running import as_array


def batches_of(example: Any) -> list[np.ndarray]:
    """One for each input."""
    given = example if isinstance(example, tuple) else (example,)
    batches = list(map(as_array, given))
    for batch, each in zip(batches, given, strict=True):
        if batch.dtype.kind not in "buif" or not (batch.ndim and batch.size):
            found = f"{batch.dtype} in the shape {batch.shape}" if hasattr(each, "shape") else f"{each!r:.80}"
            raise BadFormatError(
                f"An example is an array with a batch axis, or a tuple of one for each input, not {found}."
            )
    if not batches:
        raise BadFormatError("An example needs a batch for each input, and has none.")
    return batches
