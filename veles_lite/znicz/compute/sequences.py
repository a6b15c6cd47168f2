"""How layers over time read their input."""

import math

from veles_lite.error import BadFormatError
from veles_lite.net.layer import Padding
from veles_lite.net.value import Value

_NEUTRAL = {"product": 1, "max": -math.inf, "argmax": -math.inf, "min": math.inf, "argmin": math.inf}


def sequence_shape(layer: object, x: Value) -> tuple[int, int, int]:
    """``(batch, steps, channels)``. To ask for such a layer is to say that three axes are those."""
    if len(x.shape) != 3 and x.axes != "NT":
        hint = ' A loader gives those with layout="NTC".' * (x.axes == "NHWC")
        raise BadFormatError(f"{layer} needs sequences as (batch, steps, channels), not {x}.{hint}")
    batch, steps, channels = (*x.shape, 1)[:3]
    return batch, steps, channels


def over_all_steps(operation: str, steps: int) -> Padding:
    """For a reduction, such as ``"mean"`` or ``"max"``."""
    if operation == "mean":
        return Padding(None, factors=lambda lengths: steps / lengths[:, None])
    return Padding(None, _NEUTRAL.get(operation, 0))
