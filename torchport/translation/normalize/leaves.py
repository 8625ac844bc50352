"""The values that read nothing: inputs, fixed tensors, variables and the mode."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchport.translation.inference import make
from torchport.translation.ir import Request, Value, constant, uniform
from torchport.translation.normalize.builder import build
from torchport.translation.normalize.modes import role_of
from torchport_compat.errors import ConfigError, printable
from torchport_compat.graph import Graph, Node, Ref, Shape

_STATISTIC = re.compile(r"moving_|running_|MovingAverage")
_GUESSED_RATE = 0.5  # a placeholder's value is in no file


def _leaf(kind: str, name: str, dtype: str, shape: Shape, **attrs: Any) -> Value:
    return make(kind, (), attrs, name, [(dtype, shape)]).outputs[0]


def given_inputs(graph: Graph, request: Request, shapes: Mapping[Ref, Shape]) -> dict[Ref, Value]:
    """A value for each input. `shapes` serve where the file declares none."""
    inputs = {}
    for ref in request.inputs:
        spec = graph.spec(ref)
        if ref.node in graph.variables:
            variable = graph.variables[ref.node]
            spec = spec._replace(dtype=variable.dtype, shape=variable.shape)
        shape = shapes.get(ref) if spec.shape is None else spec.shape
        inputs[ref] = _leaf("Input", ref.node, spec.dtype or "float32", shape, ref=ref)
    return inputs


def fixed_value(graph: Graph, ref: Ref, value: Any) -> Value:
    """The constant that a user puts in a tensor's place."""
    spec = graph.spec(ref)
    dtype = graph.variables[ref.node].dtype if ref.node in graph.variables else spec.dtype
    try:
        given = np.asarray(value)
        if given.dtype.kind not in "biuf":
            raise ValueError("it is not made of numbers")
        array = given.astype(dtype or given.dtype)
        if array.dtype.kind in "biu" and not np.array_equal(array, given):
            raise ValueError("that type cannot hold it")
        if spec.shape and None not in spec.shape:
            array = np.broadcast_to(array, spec.shape) if array.ndim == 0 else array  # type: ignore[arg-type]
        if spec.shape is not None and array.ndim not in (0, len(spec.shape)):
            raise ValueError(f"the tensor has {len(spec.shape)} axes")
    except (TypeError, ValueError) as error:
        raise ConfigError(
            printable(f"Cannot fix {ref}, of the type {dtype}, at {value!r:.80}: {error}.")
        ) from error
    return constant(array, name=ref.node)


def variable(graph: Graph, node: Node) -> Value:
    """A variable. Its value stays in the checkpoint until the weights are made."""
    found = graph.variables[node.name]
    trainable = not _STATISTIC.search(node.name) if found.trainable is None else found.trainable
    trainable = trainable and "float" in found.dtype
    return _leaf(
        "Variable", node.name, found.dtype, found.shape, variable=node.name, trainable=trainable
    )


def stored(node: Node, name: str, *, was_variable: bool) -> Value:
    """A constant. One that was a variable before its graph was frozen becomes one again."""
    value = constant(node.attrs["value"], name=name)
    if not (was_variable and value.is_float):
        return value
    attrs = {"variable": name, "trainable": not _STATISTIC.search(name), "frozen": value.const}
    return _leaf("Variable", name, value.dtype, value.shape, **attrs)


def unfed(graph: Graph, node: Node, default: Value | None) -> Value | None:
    """What stands for a placeholder that is not an input, or None if nothing can."""
    role, dtype = role_of(graph, node), node.attrs["dtype"]
    if role is None:
        return default
    training = _leaf("Training", node.name, "bool", ())
    if role in ("training", "evaluation"):
        flag = training if role == "training" else build("LogicalNot", training)
        return build("Cast", flag, dtype=dtype)
    known = None if default is None else uniform(default)
    value = _GUESSED_RATE if known is None else known
    setting = _leaf("Setting", node.name, dtype, (), value=value, role=role, is_guess=known is None)
    neutral = constant(int(role == "keep_prob"), dtype)
    return build("If", training, setting, neutral, name=node.name, dtype=dtype)
