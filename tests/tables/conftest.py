import pytest


@pytest.fixture
def file(tmp_path):
    """Return a function that writes text, bytes or rows to a file. A row is a line or a list of cells."""

    def write(content, name="table.csv"):
        if not isinstance(content, str | bytes):
            lines = (row if isinstance(row, str) else ",".join(map(str, row)) for row in content)
            content = "".join(f"{line}\n" for line in lines)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
