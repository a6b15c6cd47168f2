"""What the parsers of all table files share: their arguments, size limits and text decoding."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import gzip
import io
import zlib
from collections.abc import Callable, Collection, Iterator

from veles_lite.error import LoaderError, UserError
from veles_lite.loader.findings import Findings
from veles_lite.loader.formats.files import File, Upload
from veles_lite.loader.formats.tables.options import TableOptions
from veles_lite.support.remedies import keyword, remedy

#: The limit for the unpacked size of a table.
MAX_TABLE_BYTES = 1 << 30
#: A file's kind is told from this many first bytes.
_FIRST_BYTES = 1 << 16
#: Any upload may unpack to this size, however little was reserved for it.
_MIN_UPLOAD_BUDGET = 1 << 22
_UNICODE = ("ascii", "utf-8", "utf-8-sig", *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")))


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments for parsing one table file."""

    options: TableOptions
    findings: Findings
    #: Known column names. A row that contains all of them is the header.
    names: Collection[str] = ()
    #: The encoding that the user set for training, and the decimal mark of the training table.
    training_encoding: str | None = None
    decimal: str | None = None
    #: Whether the rows are sequences, which may differ in length.
    has_sequences: bool = False
    #: Called with a lower bound on the number of rows before they are read. It raises if they are too many.
    admit: Callable[[int], None] = lambda count: None


class Budget:
    """Limits the bytes that a file may unpack to, so that a small file cannot exhaust the memory.

    For an upload, the limit is ``reserved(upload)``, which is what the server has set aside for it.
    """

    def __init__(self, file: File, reserved: Callable[[Upload], int]) -> None:
        self._file, self._spent = file, 0
        self._reserved = (
            max(reserved(file), _MIN_UPLOAD_BUDGET) if isinstance(file, Upload) else MAX_TABLE_BYTES
        )

    def spend(self, size: int) -> None:
        """Count `size` more bytes, and raise `LoaderError` if the total is above the limit."""
        self._spent += size
        require_within_limit(self._spent, self._file)
        if self._spent > self._reserved:
            raise LoaderError(f"{self._file} unpacks to far more than its size tells. Send fewer rows.")


@contextlib.contextmanager
def reporting_damage(file: File, kind: str) -> Iterator[None]:
    """Turn a parsing library's errors, which may be of any type, into a `LoaderError` that names the file."""
    try:
        yield
    except (UserError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise LoaderError(f"{file} is damaged, or no {kind}: {str(error).rstrip('.'):.200}.") from None


def first_bytes(file: File) -> bytes:
    """Return the first bytes of a file."""
    with file.open("rb") as stream:
        return stream.read(_FIRST_BYTES)


def require_within_limit(size: int, file: File) -> None:
    """Raise `LoaderError` if `size` bytes are more than a table may have."""
    if size > MAX_TABLE_BYTES:
        raise LoaderError(
            f"{file} is above the limit of {MAX_TABLE_BYTES:,} bytes for a table. Use .npy files."
        )


def read_text(file: File, request: Request) -> tuple[bytes, str]:
    """Return the content of a text file in UTF-8 without a byte order mark, and the name of its encoding."""
    import chardet

    if not (data := _read_bytes(file)):
        raise LoaderError(f"{file} is empty.")
    is_ascii = data.isascii()
    examined = data[:_FIRST_BYTES] if is_ascii else data  # Only other bytes can change the verdict.
    encoding = (
        request.options.encoding
        or chardet.detect(examined, max_bytes=len(data), include_encodings=[*_UNICODE, "cp1252"])["encoding"]
    )
    if request.training_encoding and not request.options.encoding and encoding in ("Windows-1252", "cp1252"):
        encoding = request.training_encoding  # Windows-1252 is only the detector's fallback.
    advice = remedy("If it is text, set {}.", keyword("encoding", "cp1251"), otherwise="Save it as UTF-8.")
    if encoding is None:
        raise LoaderError(f"{file} is not a text table, or is in an unusual encoding. {advice}")
    try:
        decoded = "" if is_ascii and encoding == "ascii" else data.decode(encoding)
        text = data if encoding.lower() in ("ascii", "utf-8", "utf-8-sig") else decoded.encode()
    except UnicodeError:
        raise LoaderError(f"{file} is damaged, or not in the encoding {encoding}. {advice}") from None
    if b"\0" in text:
        raise LoaderError(f"{file} is not a text table.")
    return text.removeprefix(codecs.BOM_UTF8), encoding


def read_lines(file: File, request: Request) -> list[str]:
    """Return the lines of a text file, of which there is at least one."""
    text, _ = read_text(file, request)
    return [line.decode() for line in text.splitlines(keepends=True)] or [""]


def _read_bytes(file: File) -> bytes:
    """Return the content of a file, unzipped if it is gzipped."""
    if isinstance(file, Upload):  # The server has unpacked it, within its own limits.
        return file.content
    require_within_limit(file.stat().st_size, file)
    if (data := file.read_bytes()).startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_TABLE_BYTES + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise LoaderError(f"{file} is damaged: {error}.") from None
    require_within_limit(len(data), file)
    return data
