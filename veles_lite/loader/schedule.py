"""Decides which samples make up each minibatch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from veles_lite import prng
from veles_lite.distributable import Peers
from veles_lite.support.arithmetic import ceil_div

#: The numbers of the three sets: `TEST` is 0, `VALID` is 1 and `TRAIN` is 2.
TEST, VALID, TRAIN = 0, 1, 2
#: The names of the sets, indexed by `TEST`, `VALID` and `TRAIN`.
CLASS_NAME = ("test", "validation", "train")

#: Data on disk is shuffled in two stages, so that reads stay close together: blocks of this size are
#: shuffled, and then the samples within each `_OPEN_BLOCKS` blocks.
_BLOCK_BYTES = 1 << 20
_OPEN_BLOCKS = 256


class Position(NamedTuple):
    """The start of a minibatch: its set (`TEST`, `VALID` or `TRAIN`), its epoch, and its offset."""

    kind: int
    epoch: int
    #: The number of the set's samples that come before the minibatch in this epoch.
    offset: int


class Schedule:
    """The order of the samples in each epoch. Any epoch's order can be computed from the seed at any time.

    `members` has the sample indices of each of the three sets. Only the first `shuffles` epochs get a new
    order. `sample_bytes` is given for samples on disk, which are then shuffled in blocks.
    """

    def __init__(
        self, members: list[np.ndarray], batch_size: int, shuffles: float, sample_bytes: int | None = None
    ) -> None:
        self.batch_size, self._shuffles = batch_size, shuffles
        self._block_size = max(1, _BLOCK_BYTES // sample_bytes) if sample_bytes else None
        self._key = int(prng.stream_key("loader", "order"))
        self.set_members(members)

    def set_members(self, members: list[np.ndarray]) -> None:
        """Serve these samples from now on."""
        self.members, self.lengths = members, [len(indices) for indices in members]
        self._orders: dict[float, np.ndarray] = {}

    def order(self, kind: int, epoch: int) -> np.ndarray:
        """Return the sample indices of the set `kind`, in the order of `epoch`."""
        shuffle_number = min(epoch, self._shuffles)
        if kind != TRAIN or not shuffle_number:
            return self.members[kind]
        if shuffle_number not in self._orders:
            # Prefetching looks into the next epoch, so the neighbouring orders are kept.
            self._orders = {
                other: order for other, order in self._orders.items() if abs(other - shuffle_number) == 1
            }
            self._orders[shuffle_number] = self._shuffle(
                np.random.Generator(np.random.Philox([self._key, int(shuffle_number)]))
            )
        return self._orders[shuffle_number]

    def size_at(self, position: Position) -> int:
        """Return the size of the minibatch at `position`, summed over all processes.

        A tiny last minibatch would upset training, especially batch norm. If it would have at most about an
        eighth of the batch size, the last two training minibatches share their samples evenly.
        """
        remaining, size = self.lengths[position.kind] - position.offset, self.batch_size
        tiny_size = max(2, size // 8) if size > 8 else 1
        is_tiny = position.kind == TRAIN and 0 < remaining - size <= tiny_size
        return min(size, ceil_div(remaining, 2) if is_tiny else remaining)

    def indices(self, position: Position, peers: Peers) -> np.ndarray:
        """Return the indices of this process's share of the minibatch at `position`."""
        minibatch = self.order(position.kind, position.epoch)[position.offset :][: self.size_at(position)]
        share = peers.share(len(minibatch))
        return minibatch[share.start : share.stop]

    def next_of_kind(self, position: Position) -> Position:
        """Return the position of the next minibatch of the same set, which may be in the next epoch."""
        kind, epoch, offset = position
        offset += self.size_at(position)
        return Position(kind, epoch, offset) if offset < self.lengths[kind] else Position(kind, epoch + 1, 0)

    def _shuffle(self, generator: np.random.Generator) -> np.ndarray:
        members, block = self.members[TRAIN], self._block_size
        if not block or len(members) <= block * _OPEN_BLOCKS:
            return generator.permutation(members)
        starts = generator.permutation(np.arange(0, len(members), block))
        windows = np.array_split(starts, ceil_div(len(starts), _OPEN_BLOCKS))
        return np.concatenate(
            [
                generator.permutation(np.concatenate([members[s : s + block] for s in each]))
                for each in windows
            ]
        )
