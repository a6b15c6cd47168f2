"""The base of all formats of data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from veles_lite.error import BadFormatError, LoaderError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.options import Group, Settings
from veles_lite.support.remedies import remedy, setting
from veles_lite.support.text import quoted

if TYPE_CHECKING:
    from veles_lite.loader.formats.dataset import Dataset
    from veles_lite.loader.formats.sequences.form import Form
    from veles_lite.loader.formats.source import Source

_formats: dict[str, type[Format]] = {}


class Batch(NamedTuple):
    """Raw samples to predict from, with the names that the user knows them by, or none to number them."""

    names: list[str]
    samples: np.ndarray
    #: The image that each sample was made of, if they were.
    images: Sequence[Any] | None = None


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a format is told when it reads inputs for prediction. `shape` and `dtype` are a raw sample's."""

    shape: tuple[int, ...]
    dtype: np.dtype
    settings: Settings = dataclasses.field(default_factory=Settings)
    findings: Findings = dataclasses.field(default_factory=Findings)
    #: Hears how many samples a file holds before they are made, and may refuse so many.
    admit: Callable[[int], None] = lambda count: None

    def options(self, group: type[Group]) -> Group:
        return self.settings.of(group)


@dataclasses.dataclass(frozen=True)
class Legend:
    """What stood for each class in the training masks."""

    values: tuple[int, ...]
    #: Whether the values are colours, as 0xRRGGBB.
    are_colours: bool = False
    #: The masks' palette, in hexadecimal, if they had one.
    palette: str | None = None


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of data: a frozen dataclass, which defining registers under its ``NAME``.

    The class recognises and opens data for training. An instance is the record of what that decided. A
    snapshot stores its fields, and it reads the inputs of prediction as the training data was read.
    """

    NAME: ClassVar[str]
    #: What the data is called in messages.
    TITLE: ClassVar[str] = "data"
    #: How the names of its files end, in lower case.
    SUFFIXES: ClassVar[tuple[str, ...]] = ()
    #: Formats are asked from the highest priority down. The built-in ones are below 0.
    PRIORITY: ClassVar[int] = 0
    #: What to do about data in which all samples have one class.
    ONE_CLASS_HINT: ClassVar[str] = ""

    #: A field that holds a dataclass or another format names its class as the ``record``, to be stored.
    masks: Legend | None = dataclasses.field(default=None, kw_only=True, metadata={"record": Legend})

    def __init_subclass__(cls) -> None:
        if "NAME" in vars(cls):
            _formats[cls.NAME] = cls

    @classmethod
    def claims(cls, file: File) -> bool:
        """Whether a file is of this format. By default its name tells."""
        return file.name.lower().endswith(cls.SUFFIXES)

    @classmethod
    def recognises(cls, source: Source) -> bool:
        """Whether to open `source`. By default it is enough that one of its files is of this format."""
        return any(map(cls.claims, source.files))

    @classmethod
    def open(cls, source: Source) -> Dataset:
        """The data set, with a record as its ``reader``. Files that this does not ``take`` are refused."""
        raise NotImplementedError(f"{cls.__name__} does not define open.")

    @classmethod
    def standing_in(cls, reader: Format, reading: Reading) -> Self | None:
        """A record that reads this format's files for a net that learnt from `reader`, if they suit it."""
        return None

    def takes(self, file: File) -> bool:
        """Whether `read` is the one for a file that is named as an input."""
        return self.claims(file)

    def read(self, files: Sequence[File], reading: Reading) -> Iterator[Batch]:
        """The names and raw samples of `files`, in order, in as many batches as bound the memory."""
        raise LoaderError(f"The format {self.NAME!r} does not define read, so it takes only arrays.")

    def working_bytes(self, upload: Upload) -> int:
        """About how much memory `read` takes for a file, told without reading it. A server reserves that."""
        return 8 * len(upload.content)

    def as_samples(self, given: Any, who: str, reading: Reading) -> Any:
        """What a program gave as samples, such as a data frame, as an array."""
        return given

    @property
    def form(self) -> Form | None:
        """How the samples are sequences, if they are."""
        return None

    @property
    def normalization(self) -> str:
        """The ``normalization_type`` that suits the samples. ``"auto"`` scales only bytes."""
        return "auto"

    @property
    def target_normalization(self) -> str:
        return "none"

    @property
    def value_names(self) -> list[str]:
        """What the numbers that are predicted are called, if they have names."""
        return []

    def details(self) -> str:
        """What ``inspect`` prints below the lines with which a run opens."""
        return ""

    def metadata(self) -> dict[str, Any]:
        """What a program needs to make raw samples without this library, as an exported model holds it."""
        fields = {name: value for name, value in self.to_stored().items() if name not in ("kind", "masks")}
        return {self.NAME: fields} if fields else {}

    def to_stored(self) -> dict[str, Any]:
        return {"kind": self.NAME, **stored_fields(self)}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return from_fields(cls, stored)


def formats() -> list[type[Format]]:
    """In the order in which they are asked. Of equal priority, the one defined last comes first."""
    return sorted(_formats.values(), key=lambda each: each.PRIORITY)[::-1]


def stored_reader(stored: Mapping[str, Any]) -> Format:
    """Take back what `Format.to_stored` gave."""
    if stored["kind"] not in _formats:
        advice = remedy(
            "Give the file that defines it with {}.", setting("workflow"), otherwise="Import it first."
        )
        raise LoaderError(
            f"The data was read by the format {quoted(stored['kind'])}, which is unknown. {advice}"
        )
    return _formats[stored["kind"]].from_stored(stored)


def stored_fields(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not None, as JSON holds them."""

    def plain(value: Any) -> Any:
        if isinstance(value, Format):
            return value.to_stored()
        if dataclasses.is_dataclass(value):
            return stored_fields(value)
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if not isinstance(value, str | int | float | None):
            raise BadFormatError(f"A format keeps numbers, text and lists, and no {type(value).__name__}.")
        return value

    fields = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {
        field.name: plain(value) for field, value in fields if value is not None or field.default is not None
    }


def from_fields(record: Any, stored: Mapping[str, Any]) -> Any:
    """Take back what `stored_fields` gave, with tuples for its lists. Unknown entries are ignored."""
    values = {}
    for field in (field for field in dataclasses.fields(record) if field.name in stored):
        value, inner = stored[field.name], field.metadata.get("record")
        if inner is not None and value is not None:
            value = stored_reader(value) if issubclass(inner, Format) else from_fields(inner, value)
        values[field.name] = tuple(value) if isinstance(value, list) else value
    return record(**values)


def is_padded(reader: Format) -> bool:
    """Whether its samples are sequences that NaN may pad."""
    return reader.form is not None and reader.form.is_padded
