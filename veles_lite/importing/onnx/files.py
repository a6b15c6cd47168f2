"""Reading an ONNX file and its external data, with checks against damaged and hostile files."""

from __future__ import annotations

import math
import os
from collections import Counter
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from veles_lite.error import BadFormatError

_LARGEST_FILE = 2**31  # This is protobuf's limit.
_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "a Git LFS pointer. Fetch the file itself with `git lfs pull`."
#: The narrowest type takes two bits, so a byte holds at most this many numbers.
_MOST_NUMBERS_PER_BYTE = 4


def read_model(path: Path) -> onnx.ModelProto:
    try:
        if not path.is_file():
            raise BadFormatError("it is not a file." if path.exists() else "there is no such file.")
        if (size := path.stat().st_size) >= _LARGEST_FILE:
            raise BadFormatError(f"it has {size:,} bytes, and an ONNX file has fewer than {_LARGEST_FILE:,}.")
        data = path.read_bytes()
    except OSError as error:
        raise BadFormatError(f"{error.strerror}.") from None
    if data.startswith(_LFS_POINTER):
        raise BadFormatError(f"it is {_LFS_ADVICE}")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.HasField("graph") and model.opset_import):  # A cut file lacks its opsets, which come later.
        raise BadFormatError("it is cut short, damaged, or not an ONNX file.")
    return model


class Tensors:
    """Reads the tensors of the model at `path`, from the file itself or from files beside it."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent.resolve()
        # Each file in the Hugging Face cache is a link into one folder of blobs.
        blobs = path.resolve().parent
        self._allowed = [self._folder, blobs] if blobs.name == "blobs" else [self._folder]
        self._bytes_read: Counter[Path] = Counter()
        #: How many numbers have been read so far.
        self.count = 0

    def read(self, tensor: onnx.TensorProto, name: str) -> np.ndarray:
        shape, label = tuple(tensor.dims), f"the tensor {name!r:.100}"
        try:
            if tensor.data_location == tensor.EXTERNAL:
                data = self._external(tensor, label)
                tensor = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data)
            # A damaged shape must not make NumPy allocate more than the data could fill. Raw floats are only
            # reshaped, which spares them `ByteSize`, for which protobuf serialises the tensor.
            is_raw = tensor.data_type == tensor.FLOAT and tensor.HasField("raw_data")
            is_bounded = is_raw or math.prod(shape) <= _MOST_NUMBERS_PER_BYTE * tensor.ByteSize()
            if min(shape, default=0) >= 0 and is_bounded:
                array = onnx.numpy_helper.to_array(tensor)
                self.count += array.size
                return array
        except BadFormatError:
            raise
        except OSError as error:
            raise BadFormatError(f"the data of {label} cannot be read: {error.strerror}.") from None
        except (ValueError, TypeError, KeyError, RuntimeError):
            pass
        raise BadFormatError(f"the data of {label} does not fit its type and its shape {shape!s:.100}.")

    def _external(self, tensor: onnx.TensorProto, label: str) -> bytes:
        """Return a tensor's bytes from another file, which has to lie in the model's folder."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        where = f"the data of {label} lies in {location!r:.200}"
        relative = PureWindowsPath(location)  # This class understands both kinds of slash.
        path = Path(os.path.realpath(self._folder / relative.as_posix()))
        if relative.anchor or ".." in relative.parts or not any(map(path.is_relative_to, self._allowed)):
            raise BadFormatError(f"{where}, which leads out of the model's folder.")
        if not path.is_file():
            raise BadFormatError(f"{where}, which is missing. Put that file beside the model.")
        expected = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        # One byte more than expected is enough to show that a length is wrong.
        length = min(int(entries.get("length", expected)), expected + 1)
        offset = int(entries.get("offset", 0))
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise BadFormatError(f"{where}, which is {_LFS_ADVICE}")
            if min(offset, length) < 0 or offset + length > (size := path.stat().st_size):
                raise BadFormatError(f"{where}, which is too short for {length:,} bytes from {offset:,} on.")
            self._bytes_read[path] += length
            if self._bytes_read[path] > 2 * size:  # Overlapping tensors could fill any amount of memory.
                raise BadFormatError(f"{where}, whose bytes the tensors use over and over.")
            file.seek(offset)
            return file.read(length)
