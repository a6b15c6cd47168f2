"""Data sources and the preprocessing pipeline."""

from veles_lite.loader._conversions import Convert, ToDevice, ToLayout, ToTensor, View
from veles_lite.loader._normalization import Normalize
from veles_lite.loader._operation import AllocationQuery, Context, Operation, State
from veles_lite.loader._schedule import CLASS_NAME, TEST, TRAIN, VALID
from veles_lite.loader.base import ILoader, Loader, loader_class
from veles_lite.loader.builtin import ArrayLoader, FileLoader
from veles_lite.loader.fullbatch import FullBatchLoader

__all__ = [
    "CLASS_NAME",
    "TEST",
    "TRAIN",
    "VALID",
    "AllocationQuery",
    "ArrayLoader",
    "Context",
    "Convert",
    "FileLoader",
    "FullBatchLoader",
    "ILoader",
    "Loader",
    "Normalize",
    "Operation",
    "State",
    "ToDevice",
    "ToLayout",
    "ToTensor",
    "View",
    "loader_class",
]
