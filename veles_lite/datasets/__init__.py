"""Public data sets, such as MNIST, that a workflow can name and download into the user's cache."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from veles_lite.error import LoaderError
from veles_lite.support.files import bundled_folder, cache_folder

__all__ = ["CIFAR10", "FASHION_MNIST", "MNIST", "Dataset", "RemoteFile"]


@dataclass(frozen=True)
class RemoteFile:
    """A file on the mirrors.

    A ``.gz`` file is stored unzipped. The files in a ``.tar.gz`` are extracted into the data set's folder.
    """

    name: str
    #: An upper limit for the unzipped size, in bytes. A longer download is aborted.
    size: int
    #: The checksum as ``"ALGORITHM:HEX"``, with the algorithm named as in hashlib.
    checksum: str
    #: Whether `checksum` covers the unzipped bytes. It then also holds on mirrors that recompress the file.
    unzipped: bool = True


@dataclass(frozen=True)
class Dataset:
    """A public data set, which can be used wherever a path can. Only `download` uses the network."""

    name: str
    title: str
    credit: str
    mirrors: tuple[str, ...]
    files: tuple[RemoteFile, ...]
    #: The name of a small file in ``workflows/data`` that is used until the full set is downloaded.
    sample: str | None = None
    #: The folder in which a system package installs `files`, if there is such a package.
    system_folder: str | None = None

    def __fspath__(self) -> str:
        return str(self.locate())

    @property
    def folder(self) -> Path:
        """The folder of the download. It exists only once all its files are complete."""
        return cache_folder() / "datasets" / self.name

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def locate(self) -> Path:
        """Return the path of the full set if it is downloaded or installed, or else of the bundled sample."""
        if self.folder.is_dir():
            return self.folder
        if self.system_folder and all(Path(self.system_folder, file.name).is_file() for file in self.files):
            return Path(self.system_folder)
        if self.sample is None:
            raise LoaderError(
                f"{self.title} has not been downloaded. Add --download, or --data PATH if you have it."
            )
        return bundled_folder("workflows") / "data" / self.sample

    def download(self, progress: Callable[[int], None] | None = None) -> Path:
        """Download and verify the full set, unless it is there already, and return its folder.

        `progress` is called with the number of bytes done, out of `size`. The environment variable
        ``VELES_LITE_MIRROR`` replaces the mirrors with one URL, which has a subfolder for each data set.
        """
        from veles_lite.datasets.download import fetch_folder

        if not self.folder.is_dir():
            override = os.environ.get("VELES_LITE_MIRROR")
            mirrors = (f"{override.rstrip('/')}/{self.name}",) if override else self.mirrors
            fetch_folder(self.folder, self.files, mirrors, progress or (lambda done: None))
        return self.folder


#: Handwritten digits, with a bundled sample.
MNIST = Dataset(
    name="mnist",
    title="MNIST",
    credit="by Yann LeCun, Corinna Cortes and Christopher Burges; CC BY-SA 3.0",
    mirrors=(
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        "https://ossci-datasets.s3.amazonaws.com/mnist",
    ),
    files=(
        RemoteFile(
            "train-images-idx3-ubyte.gz",
            47_040_016,
            "sha256:ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        ),
        RemoteFile(
            "train-labels-idx1-ubyte.gz",
            60_008,
            "sha256:65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        ),
        RemoteFile(
            "t10k-images-idx3-ubyte.gz",
            7_840_016,
            "sha256:0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        ),
        RemoteFile(
            "t10k-labels-idx1-ubyte.gz",
            10_008,
            "sha256:ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    sample="mnist_sample.npz",
)

#: Grey images of clothes.
FASHION_MNIST = Dataset(
    name="fashion_mnist",
    title="Fashion-MNIST",
    credit="by Han Xiao, Kashif Rasul and Roland Vollgraf, of Zalando Research; MIT licence",
    mirrors=(
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    ),
    files=(
        RemoteFile(
            "train-images-idx3-ubyte.gz",
            47_040_016,
            "sha256:c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        ),
        RemoteFile(
            "train-labels-idx1-ubyte.gz",
            60_008,
            "sha256:bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        ),
        RemoteFile(
            "t10k-images-idx3-ubyte.gz",
            7_840_016,
            "sha256:5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        ),
        RemoteFile(
            "t10k-labels-idx1-ubyte.gz",
            10_008,
            "sha256:0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
    system_folder="/usr/share/datasets/fashion-mnist",
)

#: Small colour photos.
CIFAR10 = Dataset(
    name="cifar10",
    title="CIFAR-10",
    credit="by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton",
    mirrors=("https://www.cs.toronto.edu/~kriz",),
    files=(
        RemoteFile(
            "cifar-10-binary.tar.gz",
            60_000 * 3073 + 100_000,  # The records, and room for the class names and tar's headers.
            "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            unzipped=False,
        ),
    ),
)
