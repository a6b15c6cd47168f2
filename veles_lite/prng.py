"""Counter-based random numbers: a draw is a function of the seed, a stream's name, a step and an index.

No state has to be kept between steps, so a resumed run and every backend draw the same numbers.
``ocl/common/random.cl`` is the device's side of `uniform`.
"""

import contextlib
import hashlib
import numbers
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from veles_lite.error import ConfigError

__all__ = ["RandomGenerator", "current_seed", "generator", "get", "seed", "stream_key", "uniform"]

#: Philox gives four 64-bit words for each value of its counter, and a draw takes half a word.
_DRAWS_PER_BLOCK = 8
_seed = 0
_seed_lock = threading.RLock()
_shared_generators: dict[object, "RandomGenerator"] = {}


def seed(value: int) -> None:
    """Set the seed that all streams derive from. It is 0 until set."""
    global _seed
    if not isinstance(value, numbers.Integral) or value < 0:
        raise ConfigError(f"The random seed must be a whole number, 0 or more, not {value!r}.")
    _seed = int(value)
    _shared_generators.clear()


@contextlib.contextmanager
def seeded(value: int) -> Iterator[None]:
    """Use another seed within a ``with`` block. Threads take turns, since the process has only one seed."""
    with _seed_lock:
        previous_seed, previous_generators = _seed, dict(_shared_generators)
        seed(value)
        try:
            yield
        finally:
            seed(previous_seed)
            _shared_generators.update(previous_generators)


def current_seed() -> int:
    """Return the seed that is in force."""
    return _seed


def stream_key(*labels: str | int, seed: int | None = None) -> np.uint64:
    """Return the key of the stream that `labels` name under `seed`, by default the current one."""
    text = "\0".join(map(str, (_seed if seed is None else seed, *labels)))
    return np.uint64(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little"))


def uniform(key: np.uint64, step: int, start: int, count: int) -> np.ndarray:
    """Return `count` draws of a stream at `step`, from the draw `start` on, as float32 values in [0, 1)."""
    first_block, skipped = divmod(start, _DRAWS_PER_BLOCK)
    counter = np.array([first_block, step, 0, 0], np.uint64)
    words = np.random.Philox(counter=counter, key=int(key)).random_raw((skipped + count + 1) // 2)
    draws = words.astype("<u8", copy=False).view("<u4")[skipped : skipped + count]
    # A float32 holds 24 bits exactly, so the other 8 are dropped.
    return (draws >> 8).astype(np.float32) * np.float32(2**-24)


class RandomGenerator(np.random.Generator):
    """A NumPy generator on Philox that also has VELES's `fill` and `fill_normal_real`."""

    def __init__(self, key: int | np.uint64 | np.random.BitGenerator) -> None:
        is_key = not isinstance(key, np.random.BitGenerator)
        super().__init__(np.random.Philox(key=int(key)) if is_key else key)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.bit_generator,)

    def seed(self, value: int) -> None:
        """Restart this generator alone from `value`."""
        self.bit_generator.state = np.random.Philox(key=value).state

    def fill(self, array: np.ndarray, vle_min: float = -1.0, vle_max: float = 1.0) -> None:
        """Fill `array` uniformly from the interval."""
        array[...] = self.uniform(vle_min, vle_max, array.shape)

    def fill_normal_real(
        self, array: np.ndarray, mean: float, stddev: float, clip_to_sigma: float = 5
    ) -> None:
        """Fill `array` from a normal distribution with clipped tails."""
        array[...] = mean + stddev * self.standard_normal(array.shape).clip(-clip_to_sigma, clip_to_sigma)

    def randint(self, low: int, high: int | None = None, size: Any = None) -> Any:
        """Return random integers from `low` up to, but without, `high`."""
        return self.integers(low, high, size)

    def rand(self, *shape: int) -> Any:
        """Return uniform random numbers in [0, 1)."""
        return self.random(shape or None)


def generator(*labels: str | int, seed: int | None = None) -> RandomGenerator:
    """Return a generator at the start of the stream that `labels` name, such as ``("shuffle", epoch)``."""
    return RandomGenerator(stream_key(*labels, seed=seed))


def get(key: str | int = 1) -> RandomGenerator:
    """Return the process-wide generator for `key`. It has state, which snapshots do not keep."""
    if key not in _shared_generators:
        _shared_generators[key] = generator("shared", key)
    return _shared_generators[key]
