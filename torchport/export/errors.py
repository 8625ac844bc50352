"""The error of a failed export."""

from torchport_compat.errors import TorchportError


class ExportError(TorchportError):
    """A module cannot be written as ONNX, or its ONNX does not compute what it does."""


def root_cause(error: BaseException) -> str:
    """One line on the innermost exception: the exporter wraps it in pages of advice."""
    while error.__cause__ is not None and not isinstance(error, TorchportError):
        error = error.__cause__
    first_line = next(iter(str(error).strip().splitlines()), "")[:400].rstrip(". ")
    return f"{type(error).__name__}: {first_line}"
