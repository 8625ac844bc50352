"""From a flat model to an ONNX graph, through torch's exporter and without its chatter."""

import logging
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir
import torch

from torchport.export.axes import Place, Size, resized
from torchport.export.control_flow import nest_subgraphs
from torchport.export.errors import ExportError, untraceable, untranslatable
from torchport.export.flat_model import FlatModel
from torchport.export.operators import onnx_operators
from torchport.export.optimizing import optimize
from torchport.export.quantizers import quantizer_operators
from torchport.export.shape_guards import ShapeGuards
from torchport_compat.torch_utils.torch_internals import sizes_may_be_one

# The oldest opset that torch's exporter writes.
EXPORTER_OPSET = 18
_EXPORTERS = ("torch", "onnxscript", "onnx_ir")


@dataclass(frozen=True)
class TracedModel:
    """A traced model, and the symbolic shape of each of its inputs and outputs."""

    program: torch.export.ExportedProgram
    shapes: dict[str, list[Size]]
    guards: ShapeGuards


def trace(model: FlatModel, dynamic: Collection[Place], control_flow: bool = False) -> TracedModel:
    """Record what the model computes, with symbols for the sizes of the `dynamic` axes."""
    # torch takes a size of 1 for a constant.
    ones = {(name, axis): 2 for name, axis in dynamic if model.examples[name].shape[axis] == 1}
    examples = resized(model.examples, ones)
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for owner, axis in dynamic if owner == name} or None
        for name in examples
    )
    try:
        with (
            _quiet(),
            quantizer_operators(model),
            onnx_operators(model, control_flow),
            sizes_may_be_one(),
        ):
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
        raise untraceable(error) from error
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    signature = program.graph_signature
    nodes = [*signature.user_inputs, *signature.user_outputs]
    guards = ShapeGuards([size for node in signature.user_inputs for size in values[node].shape])
    sizes = {
        name: [guards.size(size) for size in values[node].shape]
        for name, node in zip([*examples, *model.output_names], nodes, strict=True)
    }
    return TracedModel(program, sizes, guards)


def translate(traced: TracedModel, opset: int) -> ir.Model:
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
            nest_subgraphs(program.model)
            optimize(program.model)
    except Exception as error:
        raise untranslatable(error, opset) from error
    return program.model


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's own loggers and warnings. A failure reaches the user as an error."""
    names = [n for n in logging.root.manager.loggerDict if n.partition(".")[0] in _EXPORTERS]
    loggers = map(logging.getLogger, {*_EXPORTERS, *names})
    # The others inherit their level.
    levels = {each: each.level for each in loggers if each.level or each.name in _EXPORTERS}
    try:
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
