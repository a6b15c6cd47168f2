"""A model's signature: how its inputs are prepared, and what its outputs mean.

Training or the importer works it out, and it is stored with the net. Prediction, export and fine-tuning read
it. The "source" of a model is the file or the framework that it came from.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.sizing import Size, Sizing

__all__ = ["Input", "Output", "Signature"]

Meaning = Literal["logits", "probabilities", "independent_logits", "independent_probabilities", "numbers"]
#: A number, or nested tuples of them that broadcast against a channels-last sample.
Numbers = float | tuple["Numbers", ...]
_IMAGE_LAYOUTS = ("NCHW", "NHWC", "NHW")
_IMAGE_CHANNELS = (1, 3, 4)


@dataclasses.dataclass(frozen=True)
class Input:
    """One input of a model. A field is None if the model's source does not say."""

    #: The input's name in the source.
    name: str = ""
    #: The shape of one sample, as `Net.run` takes it.
    shape: tuple[int, ...] = ()
    #: A letter for each axis of a batch, such as ``"NCHW"``. None if the net's axes differ from the source's.
    layout: str | None = None
    #: The input's type in the source, such as ``"uint8"``.
    dtype: str = "float32"
    #: How an image gets to this size, as the loader's setting of that name.
    resize: Sizing | Literal["crop", "stretch"] | None = None
    #: The values of an image of more than 8 bits that become 0 and 255.
    value_range: tuple[float, float] | None = None
    #: ``"RGB"`` or ``"BGR"``.
    channel_order: Literal["RGB", "BGR"] = "RGB"
    #: The model takes ``(x - mean) / std``, where x is a raw sample such as bytes, in `channel_order`.
    mean: Numbers | None = None
    #: The standard deviation that goes with `mean`. Either both are known, or neither.
    std: Numbers | None = None
    #: The type of the raw samples that `mean` and `std` refer to. It is usually bytes.
    raw_dtype: str = "uint8"
    #: If files cannot be preprocessed as the source asks, the error's message. The model still takes tensors.
    refusal: str | None = None

    def __post_init__(self) -> None:
        _lists_to_tuples(self, "shape", "value_range")
        _check_mean_and_std(self)
        if isinstance(self.resize, Mapping):
            object.__setattr__(self, "resize", Sizing(**self.resize))
        value_range = self.value_range or (0, 1)
        _require_valid_fields(
            self,
            resize=isinstance(self.resize, Sizing) or self.resize in ("crop", "stretch", None),
            value_range=len(value_range) == 2 and -math.inf < value_range[0] < value_range[1] < math.inf,
            channel_order=self.channel_order in ("RGB", "BGR"),
            refusal=isinstance(self.refusal, str | None),
        )

    @property
    def takes_images(self) -> bool:
        """Whether the input has the shape of a grey or colour image."""
        return self.layout in _IMAGE_LAYOUTS and self.channels in _IMAGE_CHANNELS

    @property
    def size(self) -> Size | None:
        """The height and width, or None if the input lacks those axes."""
        sizes = self._sizes
        return (sizes["H"], sizes["W"]) if self.layout in _IMAGE_LAYOUTS else None

    @property
    def channels(self) -> int:
        """The size of the axis C, or 1 if there is none."""
        return self._sizes.get("C", 1)

    def loader_settings(self) -> dict[str, Any]:
        """Return the keywords with which a loader reads image files for this input, or raise `refusal`."""
        self._raise_any_refusal()
        if not self.takes_images:
            return {}
        settings = {"image_size": self.size, "channels": self.channels}
        known = {"resize": self.resize, "value_range": self.value_range}
        return settings | {name: value for name, value in known.items() if value is not None}

    def pipeline(self) -> list[dict[str, Any]]:
        """Return the steps that end the pipeline of a loader for this input, or raise `refusal`."""
        self._raise_any_refusal()
        steps: list[dict[str, Any]] = [{"type": "reverse_channels"}] if self.channel_order == "BGR" else []
        if self.mean is not None:
            steps.append({"type": "normalize", "mean": self.mean, "std": self.std})
        return steps

    @property
    def _sizes(self) -> dict[str, int]:
        return dict(zip((self.layout or "")[1:], self.shape, strict=False))

    def _raise_any_refusal(self) -> None:
        if self.refusal is not None:
            raise BadFormatError(self.refusal)


@dataclasses.dataclass(frozen=True)
class Output:
    """One output of a model. A field is None if the model's source does not say."""

    #: The output's name in the source.
    name: str = ""
    #: The name of the layer that gives the output.
    layer: str = ""
    #: The shape of one sample, as `Net.run` gives it. None while the head's size is left to the data.
    shape: tuple[int, ...] | None = None
    #: A letter for each axis of a batch, as for an `Input`.
    layout: str | None = None
    #: ``"logits"`` or ``"probabilities"`` of classes that exclude each other, ``"independent_logits"`` or
    #: ``"independent_probabilities"`` of tags, or ``"numbers"``. None if all that is known of the values is
    #: that they are not probabilities.
    meaning: Meaning | None = None
    #: The class of each channel. A single channel may have two names, and then scores the second class.
    class_names: tuple[str, ...] | None = None
    #: The least probability that means yes, for an output that answers yes or no.
    threshold: float | None = None
    #: For a regression, ``output * std + mean`` is the answer in the units of the targets.
    mean: Numbers | None = None
    #: The standard deviation that goes with `mean`.
    std: Numbers | None = None

    def __post_init__(self) -> None:
        _lists_to_tuples(self, "shape", "class_names")
        _check_mean_and_std(self)
        _require_valid_fields(
            self,
            meaning=self.meaning in (None, *get_args(Meaning)),
            class_names=all(isinstance(name, str) for name in self.class_names or ()),
            threshold=0 <= (self.threshold or 0) <= 1,
        )

    @property
    def is_map(self) -> bool:
        """Whether the output has values for each pixel."""
        return self.layout in _IMAGE_LAYOUTS and math.prod(self.shape or ()) > self.channels

    @property
    def channels(self) -> int:
        """The number of values in a vector, or else the size of the axis C."""
        shape = self.shape or (1,)
        if math.prod(shape) == max(shape):  # At most one axis is longer than 1.
            return max(shape)
        return dict(zip((self.layout or "")[1:], shape, strict=False)).get("C", 1)

    @property
    def is_probability(self) -> bool:
        """Whether the net has applied its softmax or sigmoid itself."""
        return self.meaning in ("probabilities", "independent_probabilities")

    @property
    def activation(self) -> str | None:
        """The function that makes probabilities of the output: ``"softmax"``, ``"sigmoid"`` or None."""
        return {"logits": "softmax", "independent_logits": "sigmoid"}.get(self.meaning or "")


@dataclasses.dataclass(frozen=True)
class Signature:
    """The inputs and outputs of a model, in the order of `Net.run`."""

    #: The inputs.
    inputs: tuple[Input, ...] = ()
    #: The outputs.
    outputs: tuple[Output, ...] = ()
    #: The index of the output that holds the answer, such as the logits beside hidden states.
    main: int = 0

    @property
    def input(self) -> Input:
        """The first input."""
        return self.inputs[0]

    @property
    def output(self) -> Output:
        """The main output."""
        return self.outputs[self.main]

    def with_input(self, **fields: Any) -> Signature:
        """Return a copy in which the first input has these `fields`."""
        return dataclasses.replace(self, inputs=(dataclasses.replace(self.input, **fields), *self.inputs[1:]))

    def with_output(self, **fields: Any) -> Signature:
        """Return a copy in which the main output has these `fields`."""
        outputs = list(self.outputs)
        outputs[self.main] = dataclasses.replace(self.output, **fields)
        return dataclasses.replace(self, outputs=tuple(outputs))

    def to_stored(self) -> dict[str, Any]:
        """Return the signature as a dict that JSON can hold."""
        return _as_lists(dataclasses.asdict(self))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Signature:
        """Return the signature that `to_stored` gave `stored` for."""
        try:
            inputs = tuple(Input(**each) for each in stored["inputs"])
            return cls(inputs, tuple(Output(**each) for each in stored["outputs"]), int(stored["main"]))
        except (KeyError, TypeError, ValueError) as error:
            raise BadFormatError(f"The stored signature is damaged: {error!s:.200}") from None


def _require_valid_fields(record: Input | Output, **checks: bool) -> None:
    """Raise `BadFormatError` for a bad shape or layout, or a field whose entry in `checks` is false."""
    checks["shape"] = all(isinstance(size, int | np.integer) for size in record.shape or ())
    checks["layout"] = isinstance(record.layout, str | None)
    for name, holds in checks.items():
        if not holds:
            raise BadFormatError(f"{name} in a signature cannot be {getattr(record, name)!r:.80}.")


def _lists_to_tuples(record: Input | Output, *names: str) -> None:
    """Turn the lists in these fields into tuples, so that records compare equal after a trip through JSON."""
    for name in names:
        object.__setattr__(record, name, _as_tuples(getattr(record, name)))


def _check_mean_and_std(record: Input | Output) -> None:
    """Refuse a mean or a standard deviation that cannot be used, and store both as floats or tuples."""
    if record.mean is None and record.std is None:
        return
    mean, std = np.array(record.mean, float), np.array(record.std, float)
    if not np.isfinite(mean).all() or np.isnan(std).any() or not std.all():
        raise BadFormatError("A mean has to be finite, and a deviation other than 0.")
    object.__setattr__(record, "mean", _as_tuples(mean.tolist()))
    object.__setattr__(record, "std", _as_tuples(std.tolist()))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value
