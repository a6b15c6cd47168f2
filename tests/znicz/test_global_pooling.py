import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import Layer, assert_close, check_gradients, device_for
from veles_lite.config import root
from veles_lite.error import UnknownKeywordError


def check_both(device, shape, dtype=np.float32):
    rng = np.random.default_rng(shape)
    x = rng.integers(-20, 21, shape).astype(dtype)
    errors = rng.standard_normal((shape[0], shape[3])).astype(dtype)
    average = Layer("global_avg_pooling", device, x)
    assert_close(average.run(), x.mean(axis=(1, 2), dtype=np.float64))
    shares = np.broadcast_to(errors[:, None, None] / (shape[1] * shape[2]), shape)
    assert_close(average.backward(errors).err_input, shares)

    x[0, ..., 0] = -np.inf
    x[-1, ..., -1][rng.random(shape[1:3]) < 0.1] = np.nan
    indices = np.arange(x.size).reshape(shape)
    offsets, err_input = np.empty(errors.shape, np.int32), np.zeros_like(x)
    for n, c in np.ndindex(errors.shape):
        values, cells = x[n, ..., c].ravel(), indices[n, ..., c].ravel()
        offsets[n, c] = cells[np.isnan(values)][-1] if np.isnan(values).any() else cells[values.argmax()]
        err_input.flat[offsets[n, c]] = errors[n, c]
    largest = Layer("global_max_pooling", device, x)
    np.testing.assert_array_equal(largest.run(), x.max(axis=(1, 2)), strict=True)
    np.testing.assert_array_equal(largest.forward.input_offset.mem, offsets, strict=True)
    np.testing.assert_array_equal(largest.backward(errors).err_input, err_input)


@given(
    shape=st.tuples(
        st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3, 7, 17, 50, 64, 131])
    )
)
def test_sweep_against_a_loop(device, shape):
    check_both(device, shape)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(2, 5, 9, 3), (2, 1, 2, 131), (3, 3, 2, 12)])
def test_kernels_agree_with_a_loop(ocl_device, shape):
    check_both(ocl_device, shape)


@pytest.mark.parametrize(
    ("width", "shape", "dtype"),
    [(4, (3, 7, 5, 3), np.float32), (8, (2, 7, 5, 50), np.float32), (16, (2, 9, 5, 7), np.float64)],
)
def test_kernels_with_their_sizes_compiled_in(width, shape, dtype):
    root.common.engine.specialise = "always"
    check_both(device_for("cpu", vector_width=width), shape, dtype)


@pytest.mark.parametrize("kind", ["global_avg_pooling", "global_max_pooling"])
def test_gradients_match_differences(device, kind, rng):
    check_gradients(Layer(kind, device, rng.standard_normal((2, 5, 6, 3))))


def test_the_window_follows_a_new_input_and_offsets_can_be_dropped(device, rng):
    layer = Layer("global_max_pooling", device, np.zeros((1, 2, 2, 3), np.float32), keep_offsets=False)
    layer.forward.input.reset(x := rng.standard_normal((2, 5, 7), np.float32))
    layer.forward.initialize(device=device)
    np.testing.assert_array_equal(layer.run(), x.max(axis=(1, 2))[:, None])
    assert (layer.forward.kx, layer.forward.ky, bool(layer.forward.input_offset)) == (7, 5, False)


def test_a_window_size_is_refused():
    with pytest.raises(UnknownKeywordError, match=r"'kx'.*follow from the sizes"):
        Layer("global_avg_pooling", device_for("numpy"), np.zeros((1, 2, 2, 3)), kx=2)
