"""How raw samples are sequences. They keep the user's order of axes, and their padding is NaN.

So lengths need no place of their own in packs, in files to predict from, or in an exported model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.support.remedies import remedy, setting

LAYOUTS = ("NTC", "NCT", "NT")
#: Lengths and tokens are held in the net's type.
MOST_STEPS = 1 << 24


class Form(NamedTuple):
    layout: str
    is_padded: bool = False

    @property
    def axes(self) -> str:
        """As the net gets them."""
        return "NT" if self.layout == "NT" else "NTC"

    @property
    def other_layout(self) -> str:
        return "NTC" if self.layout == "NCT" else "NCT"

    def if_steps(self) -> str:
        """Advice for channels that may be steps."""
        return remedy("If those are steps, set {}.", setting("layout", self.other_layout))

    @property
    def step_axis(self) -> int:
        """That of a raw sample."""
        return int(self.layout == "NCT")

    def turned(self, samples: np.ndarray) -> np.ndarray:
        """A view of raw samples with their steps first, or the other way."""
        return samples.swapaxes(-1, -2) if self.step_axis else samples

    def steps_of(self, raw_shape: Sequence[int]) -> int:
        return raw_shape[self.step_axis]


def real_rows(samples: np.ndarray) -> np.ndarray:
    """The real steps of a batch whose steps come first, a row each."""
    rows = samples.reshape(math.prod(samples.shape[:2]), -1)
    return rows[~np.isnan(rows[:, 0])]
