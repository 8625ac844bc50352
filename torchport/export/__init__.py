"""ONNX that is checked against the module, at every shape that it declares."""

from torchport.export.errors import ExportError
from torchport.export.exporter import ExportReport, export_onnx

__all__ = ["ExportError", "ExportReport", "export_onnx"]
