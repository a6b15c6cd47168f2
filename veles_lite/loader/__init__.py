"""Loaders, which read data sets and serve minibatches, and the pipeline that preprocesses the samples."""

from veles_lite.loader.base import ILoader, Loader, loader_class
from veles_lite.loader.builtin import ArrayLoader, FileLoader
from veles_lite.loader.datasets import Summary, describe, pack
from veles_lite.loader.formats.base import Batch, Format, Reading
from veles_lite.loader.formats.dataset import Dataset
from veles_lite.loader.formats.image_decoding import read_image
from veles_lite.loader.formats.options import Options, option
from veles_lite.loader.formats.source import Source
from veles_lite.loader.fullbatch import FullBatchLoader
from veles_lite.loader.pipeline.conversions import (
    Convert,
    ReverseChannels,
    ToDevice,
    ToLayout,
    ToTensor,
    View,
)
from veles_lite.loader.pipeline.geometry import (
    CenterCrop,
    Cutout,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomTranslate,
    Resize,
)
from veles_lite.loader.pipeline.normalization import Normalize
from veles_lite.loader.pipeline.operation import AllocationQuery, Context, Operation, State
from veles_lite.loader.preprocessing import Preprocessing
from veles_lite.loader.schedule import CLASS_NAME, TEST, TRAIN, VALID

__all__ = [
    "CLASS_NAME",
    "TEST",
    "TRAIN",
    "VALID",
    "AllocationQuery",
    "ArrayLoader",
    "Batch",
    "CenterCrop",
    "Context",
    "Convert",
    "Cutout",
    "Dataset",
    "FileLoader",
    "Format",
    "FullBatchLoader",
    "ILoader",
    "Loader",
    "Normalize",
    "Operation",
    "Options",
    "Preprocessing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomTranslate",
    "Reading",
    "Resize",
    "ReverseChannels",
    "Source",
    "State",
    "Summary",
    "ToDevice",
    "ToLayout",
    "ToTensor",
    "View",
    "describe",
    "loader_class",
    "option",
    "pack",
    "read_image",
]
