"""Examines a data set for what a split must respect: copies, groups, dates, windows and earlier runs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.loader.digests import digests_of, fingerprint
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.base import Format
from veles_lite.loader.formats.dataset import Samples
from veles_lite.loader.schedule import TRAIN
from veles_lite.loader.splitting import Split, history
from veles_lite.loader.splitting.choosing import choose
from veles_lite.loader.splitting.copies import find_copies
from veles_lite.loader.splitting.windows import Windows, find_windows
from veles_lite.loader.stored_run import stored_run

#: A larger data set is not hashed, and so not searched for duplicates.
_MOST_BYTES_EXAMINED = 1 << 32


def digests_within_limits(samples: Samples) -> np.ndarray | None:
    """Return the hash of each sample, or None if computing them would take too long."""
    if samples.digests is not None or samples.prefers_streaming:
        return samples.digests
    return digests_of(samples) if len(samples) * samples.sample_bytes <= _MOST_BYTES_EXAMINED else None


class Examination:
    """Examines the samples once, chooses their split, and describes it for the snapshot.

    `asked` is the setting ``split``. `earlier` is the ``data`` entry of the snapshot that the run starts
    from.
    """

    def __init__(
        self,
        samples: Samples,
        reader: Format,
        asked: str | None,
        earlier: Mapping[str, Any] | None,
        findings: Findings,
    ) -> None:
        self._samples, self._form, self._asked, self._findings = samples, reader.form, asked, findings
        self._stored = stored_run()
        self._earlier = earlier if self._stored is None else None
        self.digests = digests_within_limits(samples)
        if self.digests is None and not samples.prefers_streaming:
            findings.say("The samples are too large to be searched for copies, overlaps or changes.")
        reading = json.dumps(reader.to_stored(), sort_keys=True).encode()
        self._read_as = fingerprint(np.frombuffer(reading, np.uint8), samples.shape[1:])

    def refined(self, split: Split, groups: np.ndarray | None, dates: Mapping[str, np.ndarray]) -> Split:
        """Return the split that suits the data, starting from the plain random `split`."""
        stored, findings = self._stored, self._findings
        split = split if stored is None else history.with_its_sets(split, stored)
        if self.digests is not None:
            find_copies(split, self._samples, self.digests, findings)
        reasons = Findings(doubts=findings.doubts)
        chosen = choose(split, self._asked, groups, dates, self._windows(split), reasons)
        if stored and (as_before := history.as_stored(chosen, split, self._asked, stored)):
            if chosen.keys is None and chosen.times is None:
                findings.say("The samples stay split as in the stored run.")
            else:
                findings.doubt("The samples stay split as in the stored run. A new run would be stricter.")
            return as_before
        findings.facts += reasons.facts
        if self._earlier is not None:
            chosen.is_known = history.known_samples(
                chosen, self.digests, self._read_as, self._earlier, findings
            )
        return chosen

    def record(self, split: Split, members: list[np.ndarray]) -> dict[str, Any]:
        """Return the description of the split that a snapshot stores."""
        trained, read_as = None, self._read_as
        if self._stored is not None and self._stored.trained is not None:
            trained, read_as = self._stored.trained, self._stored.read_as or read_as
        elif self.digests is not None:
            trained = np.sort(history.short_digests(self.digests[members[TRAIN]]))
            if self._earlier is not None and split.is_known is not None:
                trained = np.union1d(trained, self._earlier["trained"])
        settings = history.settings_of(split, self._asked)
        return {
            "sets": split.sets(members),
            "split_settings": settings,
            "trained": trained,
            "read_as": read_as,
        }

    def _windows(self, split: Split) -> Windows | None:
        """Return the overlapping windows among the samples, if they may be signals and have any."""
        samples, form = self._samples, self._form
        # Arrays without a layout may still be signals that were read as vectors or as grey images.
        may_be_signals = form or (samples.dtype != np.uint8 and samples.shape[3:] in ((), (1,)))
        if self.digests is None or not may_be_signals or len(samples.shape) < 2:
            return None
        return find_windows(samples, form.step_axis if form else 0, split.lengths[TRAIN])
