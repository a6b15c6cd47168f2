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
    offset: int


class Schedule:
    """The order of the samples in each epoch, which depends only on the seed and the epoch.

    `members` has the sample indices of each of the three sets. Only the first `shuffles` epochs get a new
    order. `sample_bytes` is given for samples on disk, which are then shuffled in blocks.
    """

    def __init__(
        self, members: list[np.ndarray], batch_size: int, shuffles: float, sample_bytes: int | None = None
    ) -> None:
        self.members, self.batch_size = members, batch_size
        self.lengths = [len(indices) for indices in members]
        self._shuffles = shuffles
        self._block = sample_bytes and max(1, _BLOCK_BYTES // sample_bytes)
        self._key = int(prng.stream_key("loader", "order"))
        self._orders: dict[float, np.ndarray] = {}

    def order(self, kind: int, epoch: int) -> np.ndarray:
        """Return the sample indices of the set `kind`, in the order of `epoch`."""
        turn = min(epoch, self._shuffles)
        if kind != TRAIN or not turn:
            return self.members[kind]
        if turn not in self._orders:  # Prefetching looks into the next epoch, so two are kept.
            self._orders = {other: order for other, order in self._orders.items() if abs(other - turn) == 1}
            self._orders[turn] = self._shuffle(np.random.Generator(np.random.Philox([self._key, int(turn)])))
        return self._orders[turn]

    def size_at(self, position: Position) -> int:
        """Return the size of the minibatch at `position`, summed over all processes.

        A tiny last minibatch would upset training, especially batch norm. If it would have at most an eighth
        of the usual size, the last two training minibatches share their samples evenly.
        """
        left, size = self.lengths[position.kind] - position.offset, self.batch_size
        tiny_size = max(2, size // 8) if size > 8 else 1
        is_tiny = position.kind == TRAIN and 0 < left - size <= tiny_size
        return min(size, ceil_div(left, 2) if is_tiny else left)

    def indices(self, position: Position, peers: Peers) -> np.ndarray:
        """Return the indices of this process's share of the minibatch at `position`."""
        whole = self.order(position.kind, position.epoch)[position.offset :][: self.size_at(position)]
        mine = peers.share(len(whole))
        return whole[mine.start : mine.stop]

    def next_of_kind(self, position: Position) -> Position:
        """Return the position of the next minibatch of the same set, which may be in the next epoch."""
        kind, epoch, offset = position
        offset += self.size_at(position)
        return Position(kind, epoch, offset) if offset < self.lengths[kind] else Position(kind, epoch + 1, 0)

    def _shuffle(self, generator: np.random.Generator) -> np.ndarray:
        members, block = self.members[TRAIN], self._block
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
