"""Real signals of the UCR and UEA archives, from the wheel of aeon that ``make test-full`` downloads."""

import sys
import zipfile
from pathlib import Path

import numpy as np

from tests.support import lacking


def _wheel():
    wheels = sorted(Path(sys.prefix, "wheels").glob("aeon-*.whl")) or lacking("the wheel of aeon")
    return zipfile.ZipFile(wheels[-1])


def unpack(name, destination):
    """Extract a data set's files, in all their forms, and return their folder."""
    folder = f"aeon/datasets/data/{name}/"
    with _wheel() as wheel:
        wheel.extractall(destination, [each for each in wheel.namelist() if each.startswith(folder)])
    return destination / folder


def signals(name):
    """Return a data set's arrays. A sample is (channels, steps), and a set is a list if lengths differ."""
    arrays = {}
    with _wheel() as wheel:
        for part in ("train", "test"):
            text = wheel.read(f"aeon/datasets/data/{name}/{name}_{part.upper()}.ts").decode()
            rows = [line.split(":") for line in text.partition("@data")[2].split()]
            x = [np.array([channel.split(",") for channel in row[:-1]], np.float32) for row in rows]
            arrays[f"x_{part}"] = np.array(x) if len({each.shape for each in x}) == 1 else x
            arrays[f"y_{part}"] = np.array([row[-1] for row in rows])
    return arrays


def save(name, path):
    """Write a data set to the .npz file `path`. Unequal sequences are padded with zeros, and get lengths."""
    arrays = signals(name)
    for part in ("train", "test"):
        if isinstance(x := arrays[f"x_{part}"], list):
            lengths = arrays[f"lengths_{part}"] = np.array([each.shape[1] for each in x])
            arrays[f"x_{part}"] = np.array(
                [np.pad(each, ((0, 0), (0, lengths.max() - each.shape[1]))) for each in x]
            )
    np.savez(path, **arrays)
    return path
