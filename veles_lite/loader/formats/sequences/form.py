"""How raw samples are sequences. They keep the user's order of axes, and their padding is NaN.

So lengths need no place of their own in packs, in files to predict from, or in an exported model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.support.remedies import remedy, setting

#: The orders of axes: N is the sample, T the step and C the channel. "NT" is for tokens.
LAYOUTS = ("NTC", "NCT", "NT")
#: The limit for lengths and tokens. Float32 holds whole numbers exactly up to here.
MOST_STEPS = 1 << 24


class Form(NamedTuple):
    """The layout of raw sequences, and whether they may be shorter than the samples that hold them."""

    layout: str
    is_padded: bool = False

    @property
    def axes(self) -> str:
        """The layout in which the net gets the sequences, which has its channels last."""
        return "NT" if self.layout == "NT" else "NTC"

    @property
    def other_layout(self) -> str:
        return "NTC" if self.layout == "NCT" else "NCT"

    def if_steps(self) -> str:
        """Return the advice for channels that may really be steps."""
        return remedy("If those are steps, set {}.", setting("layout", self.other_layout))

    @property
    def step_axis(self) -> int:
        """The axis of the steps in one raw sample."""
        return int(self.layout == "NCT")

    def turned(self, samples: np.ndarray) -> np.ndarray:
        """Return a view of raw samples with the steps before the channels.

        Applied again, it turns them back.
        """
        return samples.swapaxes(-1, -2) if self.step_axis else samples

    def steps_of(self, raw_shape: Sequence[int]) -> int:
        return raw_shape[self.step_axis]


def real_rows(samples: np.ndarray) -> np.ndarray:
    """Return the steps of a steps-first batch that are not padding, one in each row."""
    rows = samples.reshape(math.prod(samples.shape[:2]), -1)
    return rows[~np.isnan(rows[:, 0])]
