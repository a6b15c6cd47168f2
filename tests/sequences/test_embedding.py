import numpy as np
import pytest
from torch.nn import functional as F

from tests.sequences.oracle import assert_like, scrambled_net
from tests.support import Layer, device_for
from veles_lite.error import UserError


def table(tokens, size, steps, **settings):
    layer = {"type": "embedding", "name": "table", "n_tokens": tokens, "output_sample_shape": size}
    return scrambled_net([layer | settings], (steps,), np.float32, "NT")


@pytest.mark.parametrize(
    ("tokens", "size", "lengths", "padding_index"),
    [pytest.param(4, 3, [5, 2], 1, marks=pytest.mark.kernels), (3000, 37, [40] * 70, None)],
)
def test_against_pytorch(device, rng, tokens, size, lengths, padding_index):
    def reference(rows, leaves):
        return [F.embedding(row.long(), leaves["table/weights"], padding_index) for row in rows]

    x = rng.integers(0, tokens, (len(lengths), max(lengths))).astype(np.float32)
    assert_like(table(tokens, size, max(lengths), padding_index=padding_index), reference, lengths, device, x)


def test_errors_are_summed_in_the_order_of_the_batch(ocl_device, rng):
    x, errors = rng.integers(0, 5, (16, 30)).astype(np.float32), rng.standard_normal((16, 30, 7), np.float32)
    layer = Layer("embedding", ocl_device, x, n_tokens=5, output_sample_shape=7)
    layer.run()
    expected = np.zeros((5, 7), np.float32)
    for index, error in zip(x.ravel().astype(int), errors.reshape(-1, 7), strict=True):
        expected[index] += error
    np.testing.assert_array_equal(layer.backward(errors).gradient_weights.mem, expected)


@pytest.mark.kernels
def test_a_unit_on_its_own_gives_nan_for_no_row(device):
    layer = Layer(
        "embedding", device, np.float32([[0, 3, -1, 0.5, np.nan, 2]]), n_tokens=3, output_sample_shape=2
    )
    assert np.isnan(layer.run()[0, :, 0]).tolist() == [False, True, True, True, True, False]
    gradients = layer.backward(np.ones((1, 6, 2), np.float32))
    assert (
        gradients.gradient_weights.mem.tolist() == [[1, 1], [0, 0], [1, 1]]
        and not gradients.err_input.mem.any()
    )


def test_the_padding_row_starts_at_0():
    unit = Layer(
        "embedding", device_for("numpy"), np.zeros((1, 2)), n_tokens=3, output_sample_shape=2, padding_index=1
    )
    assert unit.forward.weights.mem.any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("index", [4, -1, 1.5])
def test_an_index_beyond_the_table_is_named_by_sample(index):
    x = np.zeros((100, 3))
    x[77, 2] = index
    with pytest.raises(UserError, match=rf"index {index} in sample 77 .* 'table' .* from 0 to 3"):
        table(4, 2, 3).run(x, device="numpy")
