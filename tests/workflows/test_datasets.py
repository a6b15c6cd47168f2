"""Where data sets are found."""

import dataclasses
import gzip
import hashlib
from pathlib import Path

import pytest

from veles_lite.datasets import FASHION_MNIST
from veles_lite.error import LoaderError


def test_a_system_folder_counts_once_it_is_whole_and_until_there_is_a_download(tmp_path, monkeypatch):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
    dataset = dataclasses.replace(FASHION_MNIST, system_folder=str(tmp_path))
    for file in dataset.files:
        with pytest.raises(LoaderError, match="Add --download"):
            dataset.locate()
        (tmp_path / file.name).touch()
    assert dataset.locate() == tmp_path
    dataset.folder.mkdir(parents=True)
    assert dataset.locate() == dataset.folder


@pytest.mark.parametrize("file", FASHION_MNIST.files, ids=lambda file: file.name)
def test_the_checksums_are_those_of_debians_files(file):
    path = Path(FASHION_MNIST.system_folder, file.name)
    if not path.is_file():
        pytest.skip("needs the package dataset-fashion-mnist")
    data = gzip.decompress(path.read_bytes())
    assert (len(data), f"sha256:{hashlib.sha256(data).hexdigest()}") == (file.size, file.checksum)
