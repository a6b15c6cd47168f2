"""What a net with weights already knows of a loader's data: its outputs for some samples, and its classes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from veles_lite.engine.lengths import count_steps
from veles_lite.loader import Loader
from veles_lite.loader.formats.base import is_padded
from veles_lite.net import Net
from veles_lite.net.passes import drop_unused
from veles_lite.net.shapes import with_shapes
from veles_lite.net.source import Source


class Probe:
    """Runs `net` up to `layer` on raw samples, which are prepared as the initialized `loader` would."""

    def __init__(self, net: Net, layer: str, loader: Loader) -> None:
        assert loader.preprocessing is not None
        self._preprocessing, self._device = loader.preprocessing, loader.device
        inputs = {name: x.with_samples(self._preprocessing.sample_shape) for name, x in net.inputs.items()}
        self._net = with_shapes(drop_unused(net.changed(Source(), inputs=inputs, outputs=[layer])))

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        samples = self._preprocessing.transform(raw)
        lengths = count_steps(samples) if is_padded(self._preprocessing.reader) else None
        return self._net.run(samples, device=self._device, lengths=lengths)


def places_by_name(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return the place of each class in `known`, or None. Capitals count only if they tell two apart."""
    for spell in (str.casefold, str):
        if all(len(set(map(spell, each))) == len(set(each)) for each in (names, known)):
            break
    places = {spell(name): place for place, name in reversed(list(enumerate(known)))}
    return [places.get(spell(name)) for name in names]
