"""Random pooling geometries, and pooling written as a plain loop."""

import itertools
import math

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

#: A window with every setting in use, and unequal along the two axes.
AWKWARD = {
    "kx": 3,
    "ky": 2,
    "sliding": (2, 1),
    "padding": (1, 0, 2, 1),
    "dilation": (1, 2),
    "ceil_mode": True,
}
CHANNELS = st.sampled_from([1, 3, 7, 17, 50])


def image(rows):
    return np.array(rows, np.float32)[None, :, :, None]


def plane(array):
    return np.asarray(array)[0, :, :, 0].tolist()


def axis_windows(size, kernel, stride, before, after, dilation, ceil_mode):
    """Return each window's coordinates along an axis. Those in the padding lie outside the image."""
    span = dilation * (kernel - 1) + 1
    count = (math.ceil if ceil_mode else math.floor)((size + before + after - span) / stride) + 1
    starts = [i * stride - before for i in range(count)]
    if ceil_mode and starts and starts[-1] >= size:
        starts.pop()
    return [[at for at in range(start, start + span, dilation) if at < size + after] for start in starts]


def windows_of(shape, kx, ky, sliding, padding, dilation, ceil_mode):
    left, top, right, bottom = padding
    return (
        axis_windows(shape[1], ky, sliding[1], top, bottom, dilation[1], ceil_mode),
        axis_windows(shape[2], kx, sliding[0], left, right, dilation[0], ceil_mode),
    )


def is_possible(shape, settings):
    return all(
        windows and all(any(0 <= at < size for at in window) for window in windows)
        for windows, size in zip(windows_of(shape, **settings), shape[1:3], strict=True)
    )


def each_window(shape, settings):
    """Yield each window's position, its real cells, and its number of cells with the padding."""
    rows, columns = windows_of(shape, **settings)
    for (i, ys), (j, xs) in itertools.product(enumerate(rows), enumerate(columns)):
        cells = [(y, x) for y in ys for x in xs if 0 <= y < shape[1] and 0 <= x < shape[2]]
        yield (i, j), cells, len(ys) * len(xs)


def pooled_shape(shape, settings):
    rows, columns = windows_of(shape, **settings)
    return shape[0], len(rows), len(columns), shape[3]


def pick_by_loop(x, settings, choose):
    """Return the offset of the cell that ``choose(a window's values, its output's index)`` picks in each."""
    offsets = np.empty(pooled_shape(x.shape, settings), np.int32)
    for position, cells, _ in each_window(x.shape, settings):
        for n, c in itertools.product(range(x.shape[0]), range(x.shape[3])):
            chosen = choose([x[n, y, column, c] for y, column in cells], (n, *position, c))
            offsets[n, *position, c] = np.ravel_multi_index((n, *cells[chosen], c), x.shape)
    return offsets


def scatter_by_loop(values, offsets, shape):
    result = np.zeros(shape, values.dtype)
    for value, offset in zip(values.flat, offsets.flat, strict=True):
        result.flat[offset] += value
    return result


@st.composite
def geometries(draw, possible=True):
    """Draw ``(input, settings)``. The values are coarse, so that windows hold ties."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (int(rng.integers(1, 4)), *map(int, rng.integers(1, 12, 2)), draw(CHANNELS))
    ky, kx = map(int, rng.integers(1, 5, 2))
    padding = rng.integers(0, np.array([kx, ky, kx, ky]) + (0 if possible else 2)) * draw(st.booleans())
    settings = {
        "kx": kx,
        "ky": ky,
        "sliding": tuple(map(int, rng.integers(1, 5, 2))),
        "padding": tuple(map(int, padding)),
        "dilation": tuple(map(int, rng.choice([1, 1, 2, 3], 2))),
        "ceil_mode": draw(st.booleans()),
    }
    assume(not possible or is_possible(shape, settings))
    return (rng.integers(-40, 41, shape) / 7).astype(np.float32), settings
