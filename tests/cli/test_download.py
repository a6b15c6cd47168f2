import dataclasses
import gzip
import hashlib
import http.server
import io
import os
import struct
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

from veles_lite import datasets
from veles_lite.datasets import RemoteFile
from veles_lite.error import LoaderError

IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"
CONTENTS = {
    IMAGES: struct.pack(">4I", 0x803, 40, 28, 28) + np.random.default_rng(0).bytes(40 * 28 * 28),
    LABELS: struct.pack(">2I", 0x801, 40) + bytes(range(2)) * 20,
}


class Mirrors(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path not in self.server.files:
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.files[self.path])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server whose two mirrors, ``/a`` and ``/b``, hold a small stand-in for MNIST."""
    with http.server.HTTPServer(("127.0.0.1", 0), Mirrors) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.files = {f"/{m}/{name}": gzip.compress(data) for m in "ab" for name, data in CONTENTS.items()}
        files = [
            RemoteFile(n, len(d), f"sha256:{hashlib.sha256(d).hexdigest()}") for n, d in CONTENTS.items()
        ]
        mirrors = (f"{server.url}/a", f"{server.url}/b/")
        monkeypatch.setattr(
            datasets, "MNIST", dataclasses.replace(datasets.MNIST, mirrors=mirrors, files=files)
        )
        monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("VELES_LITE_MIRROR", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def stored():
    return {path.name: path.read_bytes() for path in datasets.MNIST.folder.iterdir()}


def test_the_sample_serves_until_the_full_set_is_asked_for(cli, server):
    def start(*words):
        outcome = cli("mnist", "-a", "numpy", "--dry-run", "exec", *words)
        assert outcome.code == 0, outcome.err
        return outcome.err

    before = start()
    assert "bundled sample" in before and "--download" in before and "9,000 training" in before
    assert server.requests == []
    assert "Yann LeCun" in start("--download")
    for later in (start(), start("--download")):
        assert "the full MNIST set" in later and "36 training" in later
    assert server.requests == [f"/a/{IMAGES}", f"/a/{LABELS}"]
    assert stored() == {name.removesuffix(".gz"): data for name, data in CONTENTS.items()}
    assert os.fspath(datasets.MNIST) == str(datasets.MNIST.folder)
    np.savez("own.npz", x_train=np.zeros((20, 28, 28), np.uint8), y_train=np.arange(20) % 2)
    assert "18 training" in start("--data", "own.npz")


@pytest.mark.parametrize(
    ("served", "fault"),
    [
        (None, "404"),
        (gzip.compress(CONTENTS[LABELS])[:-12], "ended before"),
        (gzip.compress(CONTENTS[LABELS][:-1] + b"\0"), "checksum is wrong"),
        (gzip.compress(bytes(10**7)), "longer than the 48 bytes"),
        (b"<html>Please sign in</html>", "Not a gzipped file"),
    ],
    ids=["missing", "cut", "altered", "endless", "portal"],
)
def test_a_bad_mirror_is_passed_over_and_nothing_partial_is_kept(cli, server, served, fault):
    good = server.files.pop(f"/b/{LABELS}")
    del server.files[f"/a/{LABELS}"]
    if served:
        server.files[f"/a/{LABELS}"] = served
    message = cli("mnist", "--download").refusal()
    assert LABELS in message and fault in message and "--data" in message
    assert not list(datasets.MNIST.folder.parent.iterdir())
    server.files[f"/b/{LABELS}"] = good
    datasets.MNIST.download()
    assert stored()[LABELS.removesuffix(".gz")] == CONTENTS[LABELS]


def test_an_interrupted_download_leaves_nothing(server):
    def interrupt(done):
        if done > len(CONTENTS[IMAGES]):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        datasets.MNIST.download(interrupt)
    assert not list(datasets.MNIST.folder.parent.iterdir())


def test_another_process_may_finish_first(server):
    datasets.MNIST.download(lambda done: datasets.MNIST.download())
    assert len(stored()) == 2 and len(server.requests) == 4


def test_an_archive_from_a_mirror_of_ones_own(server, monkeypatch):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("../../../batches/data_batch_1.bin")
        member.size = 3
        archive.addfile(member, io.BytesIO(b"abc"))
    server.files["/own/other/all.tar.gz"] = buffer.getvalue()
    file = RemoteFile(
        "all.tar.gz", 20_000, f"md5:{hashlib.md5(buffer.getvalue()).hexdigest()}", unzipped=False
    )
    dataset = dataclasses.replace(datasets.MNIST, name="other", files=(file,), sample=None)
    with pytest.raises(LoaderError, match="--download"):
        Path(dataset)
    monkeypatch.setenv("VELES_LITE_MIRROR", f"{server.url}/own/")
    assert {path.name: path.read_bytes() for path in dataset.download().iterdir()} == {
        "data_batch_1.bin": b"abc"
    }


def test_a_folder_as_the_mirror(server, monkeypatch, tmp_path):
    (tmp_path / "mnist").mkdir()
    for name, data in CONTENTS.items():
        (tmp_path / "mnist" / name).write_bytes(gzip.compress(data))
    monkeypatch.setenv("VELES_LITE_MIRROR", tmp_path.as_uri())
    datasets.MNIST.download()
    assert stored() == {name.removesuffix(".gz"): data for name, data in CONTENTS.items()}
    assert server.requests == []


def test_progress_rises_to_the_size_and_nothing_is_printed(server, capfd):
    datasets.MNIST.download((seen := []).append)
    assert seen == sorted(seen) and seen[-1] == datasets.MNIST.size
    assert capfd.readouterr() == ("", "")
