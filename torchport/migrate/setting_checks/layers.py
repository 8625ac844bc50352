"""Where a module's settings differ from those that TensorFlow's graph, or Keras's file, records."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torchport.migrate.setting_checks.cells import cell_problems
from torchport.migrate.setting_checks.padding import (
    convolution_problems,
    pool_problems,
    window_settings,
)
from torchport.migrate.setting_checks.training import differing_settings
from torchport.migrate.slots import slot_layout
from torchport_compat.graph import Node
from torchport_compat.mapping.checkpoint_metadata import CheckpointMetadata
from torchport_compat.mapping.forward_graph import ForwardGraph
from torchport_compat.mapping.layers import Layer
from torchport_compat.mapping.observer import Trace
from torchport_compat.mapping.plan import MappingPlan
from torchport_compat.mapping.windows import Window
from torchport_compat.printing import listed
from torchport_compat.torch_utils.optimizers import parameters_of
from torchport_compat.torch_utils.torch_internals import ConvBase, NormBase

_L1_L2 = "l1_regularization_strength l2_regularization_strength"
# The inputs of each Apply operation, by the name of the optimizer's setting. "-" is a tensor.
_APPLY_INPUTS = {
    "GradientDescent": "- lr",
    "Momentum": "- - lr grad momentum",
    "Adam": "- - - - - lr beta1 beta2 epsilon",
    "RMSProp": "- - - lr decay momentum epsilon",
    "CenteredRMSProp": "- - - - lr decay momentum epsilon",
    "Adagrad": "- - lr",
    "AdagradDA": f"- - - grad lr {_L1_L2}",
    "Adadelta": "- - - lr rho epsilon",
    "Ftrl": f"- - - grad lr {_L1_L2} learning_rate_power",
    "FtrlV2": f"- - - grad lr {_L1_L2} l2_shrinkage_regularization_strength learning_rate_power",
    "ProximalGradientDescent": f"- lr {_L1_L2}",
    "ProximalAdagrad": f"- - lr {_L1_L2}",
}


def setting_problems(
    plan: MappingPlan,
    module: nn.Module,
    trace: Trace | None,
    metadata: CheckpointMetadata,
    optimizers: Sequence[Optimizer],
) -> list[str]:
    """A message for each difference, naming all the layers that share it."""
    layers = dict(module.named_modules())
    found: dict[str, list[str]] = defaultdict(list)
    for source, target in plan.pairs:
        parameter = target.ports[0].name
        path = parameter.rpartition(".")[0].removesuffix("parametrizations.weight").rstrip(".")
        window = trace.windows.get(parameter) if trace else None
        for problem in _layer_problems(source, layers[path], window, metadata):
            found[problem].append(path or type(module).__name__)
    messages = [f"{listed(list(dict.fromkeys(names)))}: {text}" for text, names in found.items()]
    messages += _twice_trained_biases(plan, module, optimizers)
    if metadata.graph:
        messages += pool_problems(metadata.graph, trace.pools) if trace else ()
        messages += _optimizer_problems(plan, module, metadata.graph, optimizers)
    return list(dict.fromkeys(messages))


def _layer_problems(
    source: Layer, layer: nn.Module, window: Window | None, metadata: CheckpointMetadata
) -> Iterator[str]:
    graph, variable = metadata.graph, source.ports[0].name
    node = graph.uses[variable].node if graph and variable in graph.uses else None
    settings = metadata.config(variable)
    if isinstance(layer, NormBase | nn.LayerNorm | nn.GroupNorm):
        yield from _norm_problems(layer, _norm_settings(source, graph) if graph else settings)
    elif isinstance(layer, ConvBase):
        settings = window_settings(node, graph) if graph and node else settings
        yield from convolution_problems(layer, window, settings)
    elif source.cell:
        yield from cell_problems(source, layer, node, metadata)


def _norm_settings(source: Layer, graph: ForwardGraph) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for node in (graph.uses[port.name].node for port in source.ports if port.name in graph.uses):
        if "epsilon" in node.attrs:
            settings["epsilon"] = node.attrs["epsilon"]
        elif (scope := node.name.rpartition("/")[0]).rpartition("/")[2].startswith("batchnorm"):
            for value in graph.constants(graph.nodes.get(f"{scope}/add/y")):
                settings["epsilon"] = value
    mean = source.port("mean")
    for update in graph.writers(mean.name) if mean else ():
        product = graph.inputs(update)[-1]
        if product is not None and product.op == "Mul":
            # Outside training the weight of the batch is 0.
            for weight in graph.constants(graph.inputs(product)[-1]) - {0.0}:
                settings["momentum"] = 1 - weight
    return settings


def _norm_problems(layer: nn.Module, settings: Mapping[str, Any]) -> Iterator[str]:
    epsilon, momentum = settings.get("epsilon"), settings.get("momentum")
    ours = float(layer.eps)  # type: ignore[arg-type]
    if isinstance(epsilon, float) and not math.isclose(epsilon, ours, rel_tol=2e-3):
        yield f"epsilon is {ours:g}, but TensorFlow's was {epsilon:.6g}. The outputs will differ."
    is_trained = any(parameter.requires_grad for parameter in layer.parameters())
    if getattr(layer, "momentum", None) == 0 and not is_trained:  # frozen on purpose
        return
    ours = getattr(layer, "momentum", None) or 0.0
    if isinstance(momentum, float) and not math.isclose(1 - momentum, ours, rel_tol=2e-3):
        yield (
            f"momentum is {ours:g} in torch's sense, but TensorFlow's {momentum:.6g} means "
            f"{1 - momentum:.4g}. The running statistics will drift."
        )


def _twice_trained_biases(
    plan: MappingPlan, module: nn.Module, optimizers: Sequence[Optimizer]
) -> Iterator[str]:
    held = set(map(id, parameters_of(*optimizers)))
    twice = [
        name
        for name, parameter in module.named_parameters()
        if name in plan.constants and parameter.requires_grad and id(parameter) in held
    ]
    if twice:
        yield (
            f"{listed(twice)}: TensorFlow's cell has one bias, and torch's trains two, so their "
            "sum moves twice as fast. Freeze these with requires_grad_(False) to follow its curve."
        )


def _optimizer_problems(
    plan: MappingPlan, module: nn.Module, graph: ForwardGraph, optimizers: Sequence[Optimizer]
) -> Iterator[str]:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    variables = {match.parameter: match.variable for match in plan.matches}
    turns: dict[int, int] = defaultdict(int)  # how many optimizers each parameter has had
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            checked = set()
            for parameter in group["params"]:
                name = names.get(id(parameter), "")
                applies = graph.applies(variables.get(name, ""))
                turn, turns[id(parameter)] = turns[id(parameter)], turns[id(parameter)] + 1
                for node in applies[turn : turn + 1]:
                    yield from _sparse_problems(node, module, name)
                    if (key := (node.op, node.name.partition("/")[0])) not in checked:
                        checked.add(key)
                        yield from _setting_problems(node, graph, optimizer, group)


def _sparse_problems(node: Node, module: nn.Module, parameter: str) -> Iterator[str]:
    if "SparseApply" in node.op and not node.op.endswith("Adagrad"):
        path = parameter.rpartition(".")[0]
        if not getattr(module.get_submodule(path), "sparse", True):
            yield (
                f"{path}: TensorFlow updated only the rows that a batch looked up. Pass "
                "sparse=True to the embedding to follow its curve."
            )


def _setting_problems(
    node: Node, graph: ForwardGraph, optimizer: Optimizer, group: Mapping[str, Any]
) -> Iterator[str]:
    label, operation = type(optimizer).__name__, node.op.rpartition("Apply")[2]
    if operation not in _APPLY_INPUTS:
        return
    family = operation.removeprefix("Centered").removesuffix("V2")
    if family != slot_layout(optimizer, group).family:
        yield f"The optimizer is {label}, but TensorFlow's was {family}Optimizer."
        return
    keys = _APPLY_INPUTS[operation].replace("grad", "- -" if "Sparse" in node.op else "-").split()
    recorded: dict[str, Any] = {
        key: values.pop()
        for key, source in zip(keys, graph.inputs(node), strict=False)
        if len(values := graph.constants(source)) == 1
    }
    if family == "Momentum":
        recorded["use_nesterov"] = node.attrs.get("use_nesterov", False)
    yield from differing_settings(optimizer, group, recorded)
