"""Counter-based random numbers, on the host and on the device."""

import pickle

import numpy as np
import pytest

from tests.engine.adder import adder
from veles_lite import prng
from veles_lite.error import ConfigError


@pytest.mark.kernels
@pytest.mark.parametrize(("step", "start"), [(0, 0), (3, 13), (2**40, 2**35 + 5)])
def test_the_device_draws_the_same_numbers(ocl_device, step, start):
    unit, key = adder(ocl_device, np.zeros(37, np.float32)), prng.stream_key("dropout_1")
    unit.get_kernel("draw").spread(37)(unit.output, key, np.uint64(step), np.uint64(start))
    np.testing.assert_array_equal(unit.output.mem, prng.uniform(key, step, start, 37))


def test_a_draw_does_not_depend_on_where_the_range_starts():
    key = prng.stream_key("a")
    whole = prng.uniform(key, 1, 0, 50)
    for start, count in [(0, 0), (1, 1), (7, 2), (8, 8), (13, 37)]:
        np.testing.assert_array_equal(prng.uniform(key, 1, start, count), whole[start : start + count])


def test_draws_are_uniform_and_streams_unrelated():
    draws = [prng.uniform(prng.stream_key(name), step, 0, 40_000) for name in "ab" for step in (0, 1)]
    prng.seed(1)
    draws.append(prng.uniform(prng.stream_key("a"), 0, 0, 40_000))
    assert np.min(draws) >= 0 and np.max(draws) < 1
    assert np.abs(np.histogram(draws, 10, (0, 1))[0] / 20_000 - 1).max() < 0.03
    assert np.abs(np.corrcoef(draws) - np.eye(5)).max() < 0.02


def test_generators_repeat_under_one_seed():
    first = prng.get().rand(3), prng.generator("shuffle", 1).permutation(20)
    assert not np.array_equal(prng.get().rand(3), first[0])
    assert not np.array_equal(prng.generator("shuffle", 2).permutation(20), first[1])
    prng.seed(0)
    np.testing.assert_array_equal(prng.get().rand(3), first[0])
    np.testing.assert_array_equal(prng.generator("shuffle", 1).permutation(20), first[1])


def test_a_generator_fills_and_pickles():
    generator, values = prng.generator("x"), np.zeros(5000, np.float32)
    generator.fill(values, 2, 3)
    assert 2 <= values.min() < 2.01 and 2.99 < values.max() <= 3
    generator.fill_normal_real(values, 10, 2, clip_to_sigma=1)
    assert (values.min(), values.max()) == (8, 12)
    assert pickle.loads(pickle.dumps(generator)).randint(10**9) == generator.randint(10**9)


@pytest.mark.parametrize("seed", [-1, 0.5, "1"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ConfigError, match="whole number"):
        prng.seed(seed)
