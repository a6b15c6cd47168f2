"""Trained nets as ONNX models."""

from veles_lite.export.graph import ExportError, Graph
from veles_lite.export.model import export_onnx

__all__ = ["ExportError", "Graph", "export_onnx"]
