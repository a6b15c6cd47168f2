"""The Array: an ndarray with a buffer on the device, which knows which of the two is current.

On an OpenCL device, an Array leaves that bookkeeping to its ``mirror``; see ``opencl/buffers.py``. To map an
Array is to give its contents to the host, and to unmap it is to give them back to the device.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.error import BadFormatError

if TYPE_CHECKING:
    from veles_lite.backends import Device, OpenCLDevice
    from veles_lite.engine.arena import Lease
    from veles_lite.opencl.buffers import Mirror

__all__ = ["Array", "aligned_zeros"]

#: Kernels index with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1
#: Host memory starts at a multiple of this many bytes, and a view at a multiple of this many elements.
_ALIGNMENT = 256


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros at an address where a device that shares the host's memory can use them without a copy."""
    shape = (shape,) if isinstance(shape, int) else shape
    return aligned_bytes(math.prod(shape) * np.dtype(dtype).itemsize, _ALIGNMENT).view(dtype).reshape(shape)


def aligned_bytes(count: int, alignment: int) -> np.ndarray:
    """Return `count` zero bytes at an address that is a multiple of `alignment`."""
    raw = np.zeros(count + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + count]


def view_alignment(dtype: np.dtype, device: Device) -> int:
    """Return the alignment of a view on `device`, in elements. Its offset must be a multiple of this."""
    return max(_ALIGNMENT, device.alignment // dtype.itemsize)


class _OversizedError(BadFormatError, MemoryError):
    """An array is too large. It is a `MemoryError` too, so that it gets the advice to use smaller batches."""


def refuse_oversized(name: str, shape: tuple[int, ...], dtype: DTypeLike, device: Device | None) -> None:
    """Raise `BadFormatError` if kernels could not index such an array, or the device could not hold it."""
    size = math.prod(shape)
    if size > MAX_ELEMENTS:
        raise _OversizedError(
            f"{name} of shape {shape} has {size:,} elements; the limit is {MAX_ELEMENTS:,}."
        )
    nbytes = size * np.dtype(dtype).itemsize
    if device is not None and device.max_allocation is not None and nbytes > device.max_allocation:
        raise _OversizedError(
            f"{name} of shape {shape} takes {nbytes:,} bytes; the largest allocation on {device.name} "
            f"is {device.max_allocation:,}."
        )


class Array:
    """An ndarray paired with a device buffer. It takes ownership of `data`.

    Reading `mem` always gives current numbers. Once the Array is on an OpenCL device, `mem` is read-only,
    except from a call of `map_write` or `map_invalidate` until the next kernel that uses the Array. With
    `shallow_pickle`, a pickle or a copy keeps only the shape and the dtype, and holds zeros.
    """

    #: A letter for each axis, such as ``"NTC"``, or None for the default of its rank. Layers pass it on.
    axes: str | None = None
    #: For a batch of padded sequences, the `Lengths` of its samples. Layers pass it on too.
    lengths: Any = None
    #: For a view, the Array in whose memory it lies, and the element there at which it starts.
    owner: Array | None = None
    offset = 0
    #: For an Array in an arena, the `Lease` that refuses access while the memory may hold other values.
    lease: Lease | None = None
    #: While this is true, `initialize` allocates nothing, because a plan may move the Array into an arena.
    is_deferred = False

    def __init__(self, data: np.ndarray | None = None, shallow_pickle: bool = False) -> None:
        self.shallow_pickle = shallow_pickle
        #: Counts the changes to memory that this Array owns. Read `version`, which is right for views too.
        self.change_count = 0
        #: The host's memory. A view has a dummy here, which only records the shape and the dtype.
        self._host: np.ndarray | None = None
        #: The buffer on the device and its mapping state, or None on NumPy. A view has a `_ViewMirror`.
        self.mirror: Mirror | _ViewMirror | None = None
        self.reset(data)

    @property
    def mem(self) -> np.ndarray:
        """The current contents, or None in an empty Array."""
        return self._host if self.mirror is None else self.mirror.view()  # type: ignore[return-value]

    @mem.setter
    def mem(self, value: np.ndarray | None) -> None:
        current = self.mem
        if value is current:  # ``array.mem += 1`` assigns the same ndarray back.
            return
        if self.owner is not None:
            # A view's `mem` is a new ndarray each time, so the same case is recognised by the address.
            if value is not None and value.__array_interface__ == current.__array_interface__:
                return
        elif self.mirror is not None:
            raise ValueError(
                "This Array is on a device: write into it with assign(), or replace it with reset()."
            )
        self.reset(value)

    @property
    def devmem(self) -> Any:
        """The ``pyopencl.Buffer``, if any. Call `unmap` before each use of it in a raw OpenCL call."""
        return None if self.mirror is None else self.mirror.buffer

    @property
    def device(self) -> OpenCLDevice | None:
        """The OpenCL device or stream that used the Array last."""
        return None if self.mirror is None else self.mirror.device

    @property
    def host(self) -> np.ndarray:
        """The host's memory. Unlike `mem`, this does not map the Array or wait for the device.

        So it is safe to use only while the device is idle, and only if the device works in the host's memory.
        """
        if self.owner is None:
            return self._require_host()
        return self.owner.host.reshape(-1)[self.offset : self.offset + self.size].reshape(self.shape)

    @property
    def root(self) -> Array:
        """The Array that owns this one's memory, which is this one itself unless it is a view."""
        return self if self.owner is None else self.owner

    @property
    def version(self) -> int:
        """A number that rises when the contents may have changed, so that a derived copy can be renewed.

        Launches that a `Replay` repeats do not raise it.
        """
        return self.change_count if self.owner is None else self.owner.change_count

    @property
    def is_being_written(self) -> bool:
        """Whether `mem` is writable now, so that the contents may change without `version` rising."""
        return self.mirror is None or self.mirror.writing

    def reset(self, new_mem: np.ndarray | None = None) -> None:
        """Drop the buffer and hold `new_mem`. The Array keeps its identity, so links to it stay good."""
        if self.owner is not None:
            raise ValueError("A view has no memory of its own to replace: write into it with assign().")
        if new_mem is not None and not isinstance(new_mem, np.ndarray):
            raise TypeError(f"An Array holds a numpy.ndarray, not {type(new_mem).__name__}.")
        self.mirror = None
        self._host = new_mem if new_mem is None or new_mem.flags.c_contiguous else new_mem.copy()
        self.change_count += 1

    def initialize(self, device: Device | None) -> None:
        """Give the Array a buffer on `device`, or move it there. Does nothing to an empty Array."""
        if isinstance(self.mirror, _ViewMirror):
            self.mirror.owner.initialize(device)
            return
        if self._host is None or device is None or device is self.device or self.is_deferred:
            return
        if self.mirror is not None and self.mirror.move_to_queue_of(device):
            return
        refuse_oversized("An Array", self.shape, self.dtype, device)
        host = self._host if self.mirror is None else self.mirror.view().copy()
        self.mirror = device.new_mirror(host)
        self._host = host if self.mirror is None else self.mirror.host
        self.change_count += 1

    def map_read(self) -> None:
        """Wait for the device and make `mem` current."""
        if self.mirror is not None:
            self.mirror.view()

    def map_write(self) -> None:
        """Make `mem` current and writable."""
        self.change_count += 1
        if self.mirror is not None:
            self.mirror.map_for_writing(keep=True)

    def map_invalidate(self) -> None:
        """Make `mem` writable without fetching it. The caller overwrites all of it."""
        self.change_count += 1
        if self.mirror is not None:
            self.mirror.map_for_writing(keep=False)

    def unmap(self) -> None:
        """Hand the contents to the device. Launching a kernel does this for the Arrays bound to it."""
        self.change_count += 1
        if self.mirror is not None:
            self.mirror.unmap()

    def assign(self, values: ArrayLike) -> None:
        """Overwrite the whole contents from the host."""
        values = np.broadcast_to(np.asarray(values), self.shape)
        # If the values come from this very memory, invalidating it could lose them before they are read.
        if np.may_share_memory(values, self._require_host() if self.owner is None else self.host):
            self.map_write()
        else:
            self.map_invalidate()
        self.mem[...] = values

    def view(self, shape: tuple[int, ...], offset: int = 0) -> Array:
        """Return an Array of `shape` in this one's memory, from the element `offset` on.

        `offset` is a multiple of 256. In bytes, it must also be a multiple of ``device.alignment``.
        The two share their mapping state and `version`. The view cannot be `reset`.
        """
        shape = tuple(map(int, shape))
        size = math.prod(shape)
        if min((*shape, size)) < 1 or offset < 0 or offset + size > self.size or offset % _ALIGNMENT:
            raise BadFormatError(
                f"{self} has no view of shape {shape} at {offset}: a view lies within its Array, "
                f"and starts at a multiple of {_ALIGNMENT}."
            )
        view = Array(shallow_pickle=self.shallow_pickle)
        view._become_view(self.root, shape, self.offset + offset, None)
        return view

    def move_into(self, block: Array, offset: int, lease: Lease) -> None:
        """Give up the contents, and become a view of an arena's `block`. Links to the Array stay good."""
        self._become_view(block, self.shape, offset, lease)

    def move_out(self) -> None:
        """Leave the arena, and become an empty Array."""
        self.owner, self.offset, self.lease, self.axes, self.lengths = None, 0, None, None, None
        self.reset()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._require_host().shape

    @property
    def dtype(self) -> np.dtype:
        return self._require_host().dtype

    @property
    def ndim(self) -> int:
        return self._require_host().ndim

    @property
    def size(self) -> int:
        return 0 if self._host is None else self._host.size

    @property
    def itemsize(self) -> int:
        return self._require_host().itemsize

    @property
    def nbytes(self) -> int:
        return 0 if self._host is None else self._host.nbytes

    @property
    def sample_size(self) -> int:
        """The number of elements in one row of the first axis."""
        return math.prod(self.shape[1:])

    @property
    def plain(self) -> np.ndarray:
        """A flat view of `mem`."""
        return self.mem.reshape(-1)

    @property
    def matrix(self) -> np.ndarray:
        """A view of `mem` with one row per sample."""
        return self.mem.reshape(len(self), self.sample_size)

    def min(self, *args: Any, **kwargs: Any) -> Any:
        return self.mem.min(*args, **kwargs)

    def max(self, *args: Any, **kwargs: Any) -> Any:
        return self.mem.max(*args, **kwargs)

    def __bool__(self) -> bool:
        """Whether the Array holds data."""
        return self.size > 0

    def __len__(self) -> int:
        return 0 if self._host is None else len(self._host)

    def __getitem__(self, key: Any) -> Any:
        return self.mem[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.mem[key] = value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        self._require_host()
        return np.array(self.mem, dtype, copy=copy)

    def __repr__(self) -> str:
        return "Array()" if self._host is None else f"Array({self.shape}, {self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.owner is not None and self.lease is None:
            return Array.view, (self.owner, self.shape, self.offset)
        if self.lease is not None or (self.shallow_pickle and self._host is not None):
            return _zeroed, (self.shape, self.dtype)
        return Array, (None if self._host is None else np.array(self.mem), self.shallow_pickle)

    def _become_view(self, owner: Array, shape: tuple[int, ...], offset: int, lease: Lease | None) -> None:
        self.owner, self.offset, self.lease = owner, offset, lease
        self._host = np.broadcast_to(np.zeros((), owner.dtype), shape)
        self.mirror = _ViewMirror(owner, shape, offset, lease)

    def _require_host(self) -> np.ndarray:
        if self._host is None:
            raise BadFormatError("This Array is empty: the unit that fills it has not been initialized.")
        return self._host


class _ViewMirror:
    """The `mirror` of a view. It has the methods of a `Mirror`, and passes each on to the view's owner."""

    def __init__(self, owner: Array, shape: tuple[int, ...], offset: int, lease: Lease | None) -> None:
        self.owner, self._shape, self._lease = owner, shape, lease
        self._start, self._size = offset, math.prod(shape)

    @property
    def device(self) -> OpenCLDevice | None:
        return self.owner.device

    @property
    def writing(self) -> bool:
        return self.owner.is_being_written

    @property
    def buffer(self) -> Any:
        if self._lease is not None:
            self._lease.require_access()
        mirror = cast("Mirror | None", self.owner.mirror)
        if mirror is None:
            return None
        return mirror.region(self._start * mirror.host.itemsize, self._size * mirror.host.itemsize)

    def view(self) -> np.ndarray:
        if self._lease is not None:
            self._lease.require_access()
        return self.owner.mem.reshape(-1)[self._start : self._start + self._size].reshape(self._shape)

    def map_for_writing(self, keep: bool) -> None:
        if keep or self._size < self.owner.size:  # The owner's values outside the view must be kept.
            self.owner.map_write()
        else:
            self.owner.map_invalidate()

    def unmap(self) -> None:
        self.owner.unmap()


def _zeroed(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Return the Array that a shallow pickle stands for."""
    return Array(aligned_zeros(shape, dtype), shallow_pickle=True)
