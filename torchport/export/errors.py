"""The error of a failed export."""

import contextlib
import re
import traceback
from pathlib import Path

import torch

from torchport_compat.errors import TorchportError

_MISSING = re.compile(r"function found for <OpOverload\(op='\w+\._*(\w+?)(?:_ex)?_*'.*real-valued")
_PLAIN_NAMES = {"view": "a view of a tensor's bits as another type"}


class ExportError(TorchportError):
    """A module cannot be written as ONNX, or its ONNX does not compute what it does."""


def root_cause(error: BaseException) -> str:
    """One line on the innermost exception: the exporter wraps it in pages of advice."""
    while error.__cause__ is not None and not isinstance(error, TorchportError):
        error = error.__cause__
    first_line = next(iter(str(error).strip().splitlines()), "")[:400].rstrip(". ")
    return f"{type(error).__name__}: {first_line}"


def no_operator(name: str) -> ExportError:
    """What to raise for an operation that ONNX cannot express."""
    return ExportError(
        f"forward uses {name}, for which ONNX has no operator. Export the part of the model "
        "before it, and compute the rest outside."
    )


def untranslatable(error: BaseException, opset: int) -> ExportError:
    """What to raise for an error that arose between a trace and its ONNX graph."""
    cause = root_cause(error)
    if found := _MISSING.search(cause):
        return no_operator(_PLAIN_NAMES.get(found[1], found[1]))
    return ExportError(
        f"forward has no ONNX form at opset {opset}. {cause}. Replace that operation, or try a "
        "higher opset."
    )


def untraceable(error: BaseException) -> ExportError:
    """What to raise for an error that arose during a trace."""
    return ExportError(
        f"forward cannot be traced{_user_line(error)}. {root_cause(error)}. It must use only "
        "torch operations, and branch or loop on a tensor's values only in a layer's own methods."
    )


def _user_line(error: BaseException) -> str:
    """Where in the user's own code the error arose."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1], Path(contextlib.__file__))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(Path(frame.filename).is_relative_to(library) for library in libraries)
    ]
    return f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
