import numpy as np
from PIL import Image

from tests.support import device_for
from veles_lite.distributable import Peers
from veles_lite.dummy import DummyWorkflow
from veles_lite.loader import loader_class


def images(count=23, shape=(5, 6, 3), classes=3):
    x = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    return {"x_train": x, "y_train": np.arange(count) % classes}


def rank_of(rank, size):
    peers = Peers()
    peers.rank, peers.size = rank, size
    return peers


def make(source, device=None, peers=None, **settings):
    """Return an initialized loader of arrays or of a path, by default without a validation split."""
    workflow = DummyWorkflow()
    workflow.peers = peers
    name, keyword = ("arrays", "arrays") if isinstance(source, dict) else ("file", "data_path")
    loader = loader_class(name)(
        workflow, **{keyword: source, "minibatch_size": 8, "validation_ratio": 0, **settings}
    )
    assert not loader.initialize(device=device or device_for("numpy"))
    return loader


def serve(loader, steps):
    """Return the indices, the data and the labels of each of the next minibatches, without unused rows."""
    served = []
    for _ in range(steps):
        loader.run()
        arrays = (loader.minibatch_indices, loader.minibatch_data, loader.minibatch_labels)
        served.append([np.array(array)[: loader.minibatch_size] for array in arrays])
    loader.stop()
    return served


def one_epoch(loader):
    """Return the data and labels of the next training epoch, in the order of the samples."""
    indices, data, labels = map(
        np.concatenate, zip(*serve(loader, loader.minibatches_per_epoch), strict=True)
    )
    return data[indices.argsort()], labels[indices.argsort()]


def assert_same_batches(actual, expected):
    assert len(actual) == len(expected) > 0
    for batch, expected_batch in zip(actual, expected, strict=True):
        for part, expected_part in zip(batch, expected_batch, strict=True):
            np.testing.assert_array_equal(part, expected_part)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def image_folder(folder, arrays, names=("cat", "dog", "emu")):
    for number, (image, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        save(folder / names[label] / f"{number:04}.png", image)
    return folder
