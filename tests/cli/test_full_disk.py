"""A full disk ends a command with exit 2, and the command works once there is room."""

import contextlib
import resource
import shlex
from pathlib import Path

import pytest

from veles_lite.snapshots import container


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("series", [[], ["--ensemble", 2]])
@pytest.mark.parametrize("size", [0, 100, 3000])
def test_before_the_first_snapshot_the_folder_stays_free(tiny, size, series):
    with files_of_at_most(size):
        failed = tiny(*series, "--out", "run")
    assert "File too large" in failed.refusal()
    assert tiny(*series, "--out", "run").code == 0


def test_in_the_second_member_the_printed_command_goes_on(cli, tiny, monkeypatch):
    write = container.write

    def write_without_room(path, pieces):
        with files_of_at_most(100) if "member-2" in str(path) else contextlib.nullcontext():
            write(path, pieces)

    with monkeypatch.context() as patch:
        patch.setattr(container, "write", write_without_room)
        refusal = tiny("--ensemble", 2, "--out", "run").refusal()
    assert "give -w run" in tiny("--ensemble", 2, "--out", "run").refusal()
    words = shlex.split(refusal.partition("Resume with:\n")[2])
    assert cli(*words[words.index("tiny.py") :]).code == 0


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("trials_before", "size"),
    [
        (0, 50_000),
        (1, 0),
        pytest.param(1, None, marks=pytest.mark.full),
        *(pytest.param(0, size, marks=pytest.mark.full) for size in range(0, 100_000, 8192)),
    ],
)
def test_a_search_goes_on_once_there_is_room(tiny, trials_before, size):
    Path("space.py").write_text(
        "from veles_lite.search import Range\n"
        "root.tiny.layers[0]['<-']['learning_rate'] = Range(0.05, 0.001, 0.5)"
    )
    words = "space.py", "--out", "run", "--epochs", 1, "--optimize"
    if trials_before:
        assert tiny(*words, trials_before).code == 0
    with files_of_at_most(Path("run/study.db").stat().st_size if size is None else size):
        failed = tiny(*words, 200)
    assert "make room" in failed.refusal()
    done = failed.err.count("Trial ") + trials_before
    assert tiny(*words, done + 1).code == 0 and Path("run/best.py").is_file()
