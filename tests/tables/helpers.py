import json

from veles_lite.loader import Preprocessing
from veles_lite.loader.formats import open_dataset
from veles_lite.loader.formats.options import Settings


def opened(data, targets=None, **settings):
    return open_dataset(data, Settings(settings), targets)


def raw(loader):
    return loader.raw_samples(range(loader.total_samples))


def stored(loader):
    """Return the loader's preprocessing after a round trip through JSON, as a snapshot keeps it."""
    plain, tensors = loader.preprocessing.to_stored()
    return Preprocessing.from_stored(json.loads(json.dumps(plain, allow_nan=False)), tensors)


def said(summary):
    return "\n".join(summary.facts)


def learnt_from(dataset):
    """Return the names of the columns that are inputs."""
    return [column.name for column in dataset.reader.columns if column.is_read]
