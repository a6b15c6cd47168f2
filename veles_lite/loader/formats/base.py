"""The base class of data formats, their registry, and how their readers are stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from veles_lite.error import BadFormatError, LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.options import Group, Settings
from veles_lite.support.remedies import keyword, remedy
from veles_lite.support.text import quoted

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from veles_lite.loader.formats.dataset import Dataset
    from veles_lite.loader.formats.image_decoding import ImageSource
    from veles_lite.loader.formats.sequence_samples import Form
    from veles_lite.loader.formats.source import Source

_Record = TypeVar("_Record", bound="DataclassInstance")
_formats: dict[str, type[Format]] = {}


class Batch(NamedTuple):
    """Raw samples for prediction, with a name for each. If `names` is empty, the samples are numbered."""

    names: list[str]
    samples: np.ndarray
    #: The image that each sample came from, if the inputs were images.
    images: Sequence[ImageSource] | None = None


@dataclasses.dataclass(frozen=True)
class Reading:
    """The context in which a reader, which is an instance of a `Format`, reads the inputs of prediction."""

    #: The shape and the type of a raw sample, which is a sample as it is read, before the pipeline.
    shape: tuple[int, ...]
    dtype: np.dtype
    settings: Settings = dataclasses.field(default_factory=Settings)
    findings: Findings = dataclasses.field(default_factory=Findings)
    #: Called with the number of samples in a file before they are read. It raises if they are too many.
    admit: Callable[[int], None] = lambda count: None

    def options(self, group: type[Group]) -> Group:
        return self.settings.of(group)


@dataclasses.dataclass(frozen=True)
class Legend:
    """The pixel value that stood for each class in the training masks."""

    values: tuple[int, ...]
    #: Whether the values are colours, as 0xRRGGBB.
    are_colours: bool = False
    #: The masks' palette in hexadecimal, if they had one.
    palette: str | None = None


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of data. A subclass is a frozen dataclass, and defining it registers it under its ``NAME``.

    The class methods recognise and open data for training. An instance is called a *reader*: its fields
    record what opening decided, such as the image size. A snapshot stores those fields, so that the reader
    can later read the inputs of prediction as the training data was read.

    Three methods decide what is read: `claims` judges one file, `recognises` all of the training data, and
    `takes` a file that is given for prediction.
    """

    NAME: ClassVar[str]
    #: What the data is called in messages.
    TITLE: ClassVar[str] = "data"
    #: The suffixes of the format's files, in lower case.
    SUFFIXES: ClassVar[tuple[str, ...]] = ()
    #: Formats are tried from the highest priority down. The built-in ones are below 0.
    PRIORITY: ClassVar[int] = 0
    #: Whether the data can only be a folder, so that `open` is not given a file that it does not recognise.
    IS_FOLDER: ClassVar[bool] = False
    #: Advice for the error that all samples have the same class.
    ONE_CLASS_HINT: ClassVar[str] = ""

    # A field that holds a dataclass or another reader names that class in its metadata, under "record", so
    # that `from_stored` can restore it.
    #: How the training masks encoded their classes, if the targets were masks.
    masks: Legend | None = dataclasses.field(default=None, kw_only=True, metadata={"record": Legend})

    def __init_subclass__(cls) -> None:
        if "NAME" in vars(cls):
            _formats[cls.NAME] = cls

    @classmethod
    def claims(cls, file: File) -> bool:
        """Return whether `file` is in this format. By default its suffix decides."""
        return file.name.lower().endswith(cls.SUFFIXES)

    @classmethod
    def recognises(cls, source: Source) -> bool:
        """Return whether this format should open `source` for training. It does if it `claims` any file."""
        return any(map(cls.claims, source.files))

    @classmethod
    def open(cls, source: Source) -> Dataset:
        """Return the data set, with an instance of this class as its ``reader``.

        It must call ``source.take`` with the files that it reads. Any other file in the folder is an error.
        """
        raise NotImplementedError(f"{cls.__name__} does not define open.")

    @classmethod
    def for_model_of(cls, reader: Format, reading: Reading) -> Self | None:
        """Return a reader of this format for a model that was trained with `reader`, or None if none fits.

        This is how a model that was trained on arrays of images can predict from JPEG files.
        """
        return None

    def takes(self, file: File) -> bool:
        """Return whether this reader should `read` a file that is given for prediction."""
        return self.claims(file)

    def read(self, files: Sequence[File], reading: Reading) -> Iterator[Batch]:
        """Yield the names and raw samples of `files` in order, in batches that bound the memory."""
        raise LoaderError(f"The format {self.NAME!r} does not define read, so it takes only arrays.")

    def working_bytes(self, upload: Upload) -> int:
        """Estimate the memory that `read` needs for `upload`, without reading it.

        A server reserves that much.
        """
        return 8 * len(upload.content)

    def as_samples(self, given: Any, who: str, reading: Reading) -> Any:
        """Convert samples that a program passed, such as a data frame, to an array.

        `who` is what error messages call them.
        """
        return given

    @property
    def form(self) -> Form | None:
        """The layout of the samples if they are sequences, or else None."""
        return None

    @property
    def reads_sequences(self) -> bool:
        """Whether the samples are sequences: signals or tokens."""
        return self.form is not None

    @property
    def n_tokens(self) -> int | None:
        """The size of the vocabulary if the samples are tokens, or else None."""
        return None

    @property
    def normalization(self) -> str:
        """The ``normalization_type`` that suits the samples. ``"auto"`` scales only bytes."""
        return "auto"

    @property
    def target_normalization(self) -> str:
        """The ``target_normalization_type`` that suits regression targets."""
        return "none"

    @property
    def value_names(self) -> list[str]:
        """The names of the predicted numbers, if they have any."""
        return []

    def details(self) -> str:
        """Return the text that ``inspect`` prints below the facts."""
        return ""

    def metadata(self) -> dict[str, Any]:
        """Return what another program needs to make raw samples. An exported model carries it."""
        fields = {name: value for name, value in self.to_stored().items() if name not in ("kind", "masks")}
        return {self.NAME: fields} if fields else {}

    def to_stored(self) -> dict[str, Any]:
        """Return the reader as plain data for JSON. `stored_reader` restores it."""
        return {"kind": self.NAME, **stored_fields(self)}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return _from_fields(cls, stored)


def formats() -> list[type[Format]]:
    """Return all formats in the order in which they are tried: by priority, then the last defined first."""
    return sorted(_formats.values(), key=lambda each: each.PRIORITY)[::-1]


def stored_reader(stored: Mapping[str, Any]) -> Format:
    """Restore a reader from the result of `Format.to_stored`."""
    if stored["kind"] not in _formats:
        advice = remedy(
            "Give the file that defines it with {}.", keyword("workflow"), otherwise="Import it first."
        )
        raise LoaderError(
            f"The data was read by the format {quoted(stored['kind'])}, which is unknown. {advice}"
        )
    return _formats[stored["kind"]].from_stored(stored)


def as_json(value: object, convert: Callable[[Any, str], Any], path: str = "") -> Any:
    """Return `value` as plain data for JSON.

    Readers, dicts, lists and scalars are handled here. Any other object is replaced by the result of
    `convert`, which also gets the dotted `path` that leads to the object.
    """
    if isinstance(value, Format):
        return value.to_stored()
    if isinstance(value, Mapping):
        return {key: as_json(item, convert, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, convert, f"{path}.{index}") for index, item in enumerate(value)]
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        return value.item()
    return value if isinstance(value, str | int | float | None) else convert(value, path)


def stored_fields(record: DataclassInstance) -> dict[str, Any]:
    """Return the fields of a dataclass as plain data for JSON, without those that are None by default."""

    def convert(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray):
            return value.tolist()
        if not dataclasses.is_dataclass(type(value)):
            raise BadFormatError(
                f"A format's fields must be numbers, text or lists, not {type(value).__name__}."
            )
        return stored_fields(value)

    stored = {}
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if value is not None or field.default is not None:
            stored[_stored_key(field)] = as_json(value, convert)
    return stored


def _from_fields(record: type[_Record], stored: Mapping[str, Any]) -> _Record:
    """Restore a dataclass from the result of `stored_fields`.

    Lists become tuples, and unknown keys are ignored.
    """
    values = {}
    for field in dataclasses.fields(record):
        if _stored_key(field) not in stored:
            continue
        value, field_class = stored[_stored_key(field)], field.metadata.get("record")
        if field_class is not None and value is not None:
            value = (
                stored_reader(value) if issubclass(field_class, Format) else _from_fields(field_class, value)
            )
        values[field.name] = tuple(value) if isinstance(value, list) else value
    return record(**values)


def _stored_key(field: dataclasses.Field[Any]) -> str:
    """Return the key of a field in stored files, which is its name unless its metadata has a ``key``."""
    return field.metadata.get("key", field.name)


def is_padded(reader: Format) -> bool:
    """Return whether the samples of `reader` are sequences that may be padded with NaN."""
    return reader.form is not None and reader.form.is_padded
