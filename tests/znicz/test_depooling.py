import numpy as np
import pytest
from hypothesis import given

from tests.support import Layer, check_gradients, device_for, poison
from tests.znicz.pooling_support import AWKWARD, geometries, image, plane, scatter_by_loop
from veles_lite.dummy import DummyWorkflow
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.znicz.depooling import Depooling, GDDepooling
from veles_lite.znicz.pooling import AvgPooling, MaxPooling


def by_hand(device, values, offsets, source):
    return Layer("depooling", device, values, {"output_offset": offsets, "output_shape_source": source})


def check_both_ways(device, x, settings, kind="max_pooling"):
    pool, rng = Layer(kind, device, x, **settings), np.random.default_rng(2)
    values, errors = (
        rng.standard_normal(pool.run().shape, np.float32),
        rng.standard_normal(x.shape, np.float32),
    )
    offsets = np.array(pool.forward.input_offset)
    expected = scatter_by_loop(values, offsets, x.shape)

    untied = by_hand(device, values, offsets, x)
    np.testing.assert_array_equal(untied.run(), expected, strict=True)
    np.testing.assert_array_equal(untied.backward(errors).err_input, errors.take(offsets))

    forward, back = (unit(pool.workflow).tie_to(pool.forward) for unit in (Depooling, GDDepooling))
    forward.input = back.input = Array(values)
    back.err_output = Array(errors)
    for unit, result in ((forward, forward.output), (back, back.err_input)):
        assert not unit.initialize(device=device)
        poison(result)
        unit.run()
    np.testing.assert_array_equal(forward.output, expected)
    np.testing.assert_array_equal(back.err_input, errors.take(offsets))


@given(case=geometries())
def test_sweep_against_a_loop(device, case):
    check_both_ways(device, *case)


@pytest.mark.kernels
def test_kernels_agree_with_a_loop(ocl_device, rng):
    check_both_ways(ocl_device, rng.standard_normal((2, 4, 5, 5), np.float32), AWKWARD)


def test_it_undoes_global_pooling(device, rng):
    check_both_ways(device, rng.standard_normal((2, 4, 5, 5), np.float32), {}, "global_max_pooling")


@pytest.mark.kernels
def test_duplicates_add_and_stray_offsets_are_ignored(device):
    offsets = np.array([2, 2, -1, 3, 0], np.int32).reshape(1, 1, 5, 1)
    layer = by_hand(device, image([[1, 2, 4, 8, 16]]), offsets, image([[0, 0, 0]]))
    assert plane(layer.run()) == [[16, 0, 3]]
    assert plane(layer.backward(image([[5, 6, 7]])).err_input) == [[7, 7, 0, 0, 5]]


def test_gradients_match_differences(device, rng):
    pool = Layer("max_pooling", device_for("numpy"), x := rng.standard_normal((2, 5, 6, 3)), **AWKWARD)
    check_gradients(by_hand(device, pool.run(), pool.forward.input_offset.mem, x))


def test_tying_makes_a_pooling_keep_its_offsets():
    pool = MaxPooling(workflow := DummyWorkflow(), kx=2, ky=2, keep_offsets=False)
    Depooling(workflow).tie_to(pool)
    assert pool.keep_offsets


def test_mismatched_partners_are_refused(device):
    with pytest.raises(ConfigError, match="not to AvgPooling"):
        Depooling(workflow := DummyWorkflow()).tie_to(AvgPooling(workflow, kx=2, ky=2))
    with pytest.raises(BadFormatError, match=r"'output_offset'.*\(3,\)"):
        by_hand(device, image([[1, 2]]), np.zeros(3, np.int32), image([[0, 0, 0]]))
    with pytest.raises(BadFormatError, match="batch size and the channels"):
        by_hand(device, image([[1, 2]]), np.zeros(2, np.int32), np.zeros((1, 2, 2, 3)))
