"""From a flat model to an ONNX graph, through torch's exporter and without its chatter."""

import io
import logging
import sys
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch.fx.experimental import _config as shape_config

from torchport.export.axes import Place, Size, resized
from torchport.export.errors import ExportError, root_cause
from torchport.export.flat_model import FlatModel
from torchport.export.operators import onnx_operators
from torchport.export.shape_guards import Assumptions

# The oldest opset that torch's exporter writes.
EXPORTER_OPSET = 18


@dataclass(frozen=True)
class Trace:
    """A traced model, and the symbolic shape of each of its inputs and outputs."""

    program: torch.export.ExportedProgram
    shapes: dict[str, list[Size]]
    assumptions: Assumptions


def trace(model: FlatModel, dynamic: Collection[Place]) -> Trace:
    """Record what the model computes, with symbols for the sizes of the `dynamic` axes."""
    # torch takes a size of 1 for a constant.
    ones = {(name, axis): 2 for name, axis in dynamic if model.examples[name].shape[axis] == 1}
    examples = resized(model.examples, ones)
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for owner, axis in dynamic if owner == name} or None
        for name in examples
    )
    sizes_may_be_one = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    try:
        with _quiet(), onnx_operators(model), sizes_may_be_one:
            program = torch.export.export(
                model,
                tuple(tensor.clone() for tensor in examples.values()),
                dynamic_shapes=(shapes,),
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(
            f"forward cannot be traced{_user_line(error)}. {root_cause(error)}. It must use only "
            "torch operations, and not branch or loop on the values in a tensor."
        ) from error
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    signature = program.graph_signature
    nodes = [*signature.user_inputs, *signature.user_outputs]
    assumptions = Assumptions(
        [size for node in signature.user_inputs for size in values[node].shape]
    )
    sizes = {
        name: [assumptions.size(size) for size in values[node].shape]
        for name, node in zip([*examples, *model.output_names], nodes, strict=True)
    }
    return Trace(program, sizes, assumptions)


def translate(traced: Trace, opset: int) -> ir.Model:
    """Turn a trace into ONNX, with all that depends on the weights alone computed in advance."""
    try:
        with _quiet():
            program = torch.onnx.export(
                traced.program,
                dynamo=True,
                opset_version=max(opset, EXPORTER_OPSET),
                optimize=False,
                verbose=False,
            )
            assert program is not None
            _optimize(program.model)
    except Exception as error:
        raise ExportError(
            f"forward has no ONNX form at opset {opset}. {root_cause(error)}. Replace that "
            "operation, or try a higher opset."
        ) from error
    return program.model


def _optimize(model: ir.Model) -> None:
    # Without limits, so that masks, zero biases and rearranged kernels of any size are folded in.
    limits: dict[str, Any] = {"input_size_limit": sys.maxsize, "output_size_limit": sys.maxsize}
    onnxscript.optimizer.fold_constants(
        model, should_fold=lambda node: node.op_type == "ConstantOfShape" or None, **limits
    )
    onnxscript.optimizer.optimize(model, **limits)


def _user_line(error: BaseException) -> str:
    """Where in the user's own code the error arose."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(Path(frame.filename).is_relative_to(library) for library in libraries)
    ]
    return f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""


@contextmanager
def _quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)
