"""Arrays on a device: mapping, versions, streams, copies and size limits."""

import copy
import gc
import pickle

import numpy as np
import pytest

from tests.engine.adder import Adder, adder
from tests.support import MIRRORS, device_with_mirrors
from veles_lite.backends import NumpyDevice
from veles_lite.error import BadFormatError
from veles_lite.memory import Array, aligned_zeros


@pytest.fixture(params=MIRRORS)
def device(request):
    return device_with_mirrors(request.param)


@pytest.fixture
def unit(device):
    unit = adder(device, np.arange(6, dtype=np.float32).reshape(3, 2))
    unit.run()
    return unit


def test_it_looks_like_an_ndarray():
    array = Array(np.arange(24.0).reshape(2, 3, 4)[:, ::2])
    assert (len(array), array.size, array.sample_size, array.nbytes) == (2, 16, 8, 128)
    assert (array.matrix.shape, array.plain.shape, array.max(), array[1, 1, 0]) == ((2, 8), (16,), 23, 20)
    array.plain[0] = -1
    assert np.asarray(array)[0, 0, 0] == -1


def test_an_empty_array():
    array = Array()
    assert not array and len(array) == 0 and array.mem is None
    with pytest.raises(BadFormatError, match="empty"):
        np.asarray(array)
    with pytest.raises(TypeError, match="not list"):
        Array([1])


def test_reading_is_never_stale(unit):
    assert unit.output.mem[0, 0] == 1
    unit.amount = 5.0
    unit.run()
    assert unit.output.mem[0, 0] == 5


def test_writing_needs_a_map(unit):
    with pytest.raises(ValueError, match="read-only"):
        unit.input.mem[0] = 1
    unit.input.map_read()
    with pytest.raises(ValueError, match="read-only"):
        unit.input[0] = 1
    with pytest.raises(ValueError, match="assign"):
        unit.input.mem = np.zeros((3, 2), np.float32)


def test_map_write_keeps_what_a_kernel_wrote_and_reaches_the_next_one(unit, device):
    unit.output.map_write()
    unit.output.mem += 10
    follower = adder(device, unit.output)
    follower.run()
    assert follower.output.plain.tolist() == [12, 13, 14, 15, 16, 17]


def test_a_view_that_was_kept_cannot_be_written_after_the_next_kernel(unit):
    unit.input.map_invalidate()
    view = unit.input.mem
    view[...] = 7
    unit.run()
    assert (unit.output.mem == 8).all()
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 0


def test_a_write_waits_for_the_kernels_that_read_the_old_contents(device):
    source = Array(np.zeros(20_000, np.float32))
    readers = [adder(device, source) for _ in range(8)]
    for value, reader in enumerate(readers):
        source.assign(value)
        reader.run()
    assert [set(reader.output.mem.tolist()) for reader in readers] == [{n + 1} for n in range(8)]


def test_assign_from_its_own_contents(unit):
    unit.output.assign(unit.output.mem[::-1])
    unit.output.unmap()
    assert unit.output.mem.tolist() == [[5, 6], [3, 4], [1, 2]]


def test_only_zero_copy_shares_memory_with_the_device(device):
    host = aligned_zeros(64, np.float32)
    unit = Adder()
    unit.input, unit.output = Array(np.ones(64, np.float32)), Array(host)
    unit.initialize(device=device)
    unit.run()
    device.sync()
    assert host[0] == (2 if device.zero_copy else 0)
    assert np.shares_memory(unit.output.mem, host) and host[0] == 2


def test_unaligned_and_read_only_data_is_taken(device):
    data = np.arange(8, dtype=np.float32)[1:]
    data.flags.writeable = False
    unit = adder(device, data)
    unit.run()
    unit.input.assign(0)
    assert unit.output.mem.tolist() == [2, 3, 4, 5, 6, 7, 8] and data[0] == 1


def test_the_version_rises_only_when_the_contents_may_change(unit):
    versions = unit.input.version, unit.output.version
    unit.input.map_read()
    unit.run()
    assert unit.input.version == versions[0] and unit.output.version > versions[1]
    unit.input.map_write()
    assert unit.input.version > versions[0]


def test_an_array_carries_its_contents_between_streams_and_backends(device):
    stream = device.stream()
    assert stream.queue is not device.queue and stream.context is device.context
    chain = [adder(device, np.zeros(20_000, np.float32))]
    for each_device in (stream, device, stream, NumpyDevice(), device):
        chain.append(adder(each_device, chain[-1].output))
    for start in range(10):
        chain[0].input.assign(start)
        for unit in chain:
            unit.run()
        assert (chain[-1].output.mem == start + 6).all()
    chain[-1].output.initialize(NumpyDevice())
    assert chain[-1].output.devmem is None and (chain[-1].output.mem == 15).all()


def test_memory_outlives_an_array_that_queued_kernels_still_read(device):
    unit = adder(device, np.full(20_000, 3, np.float32))
    for _ in range(50):
        unit.run()
    output = unit.output
    unit.input.reset()
    gc.collect()
    # If the input's memory had been freed, one of these would reuse it and spoil the output.
    litter = [np.full(20_064, np.nan, np.float32) for _ in range(20)]
    assert (output.mem == 4).all() and litter


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda array: pickle.loads(pickle.dumps(array))])
def test_a_copy_has_the_current_numbers_and_no_device(unit, clone):
    twin = clone(unit.output)
    twin.mem[0] = 0
    assert twin.device is None and twin.mem[2, 1] == 6 and unit.output.mem[0, 0] == 1
    unit.output.shallow_pickle = True
    assert clone(unit.output).mem.tolist() == [[0, 0]] * 3


def test_an_oversized_array_is_refused_before_it_is_allocated(unit, device, monkeypatch):
    with pytest.raises(BadFormatError, match=r"'output' of Adder.*2,147,483,648 elements.*2,147,483,647"):
        unit.allocate("output", (2**16, 2**15), np.float32)
    monkeypatch.setattr(device, "max_allocation", 1000)
    with pytest.raises(BadFormatError, match=r"'output' of Adder.*1,004 bytes.*1,000"):
        unit.allocate("output", (251,), np.float32)
    with pytest.raises(BadFormatError, match="1,008 bytes"):
        Array(np.zeros(126)).initialize(device)
    assert unit.output.shape == (3, 2)
