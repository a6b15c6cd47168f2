"""How layers over time read their input."""

from veles_lite.error import BadFormatError
from veles_lite.net._value import Value


def sequence_shape(layer: object, x: Value) -> tuple[int, int, int]:
    """``(batch, steps, channels)``. To ask for such a layer is to say that three axes are those."""
    if len(x.shape) != 3 and x.axes != "NT":
        raise BadFormatError(f"{layer} needs sequences as (batch, steps, channels), not {x}.")
    batch, steps, channels = (*x.shape, 1)[:3]
    return batch, steps, channels
