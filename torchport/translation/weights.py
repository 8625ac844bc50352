"""A translated module's weights. The mapper lays them out, by rules that leave it no choice."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchport.translation.ir import Value
from torchport.translation.layers import Layer, Source
from torchport.translation.writing.network import Network
from torchport_compat.checkpoint.roles import Kind, classify
from torchport_compat.graph import Graph
from torchport_compat.mapping.pairing import Basis
from torchport_compat.mapping.plan import Match
from torchport_compat.mapping.rules import NamePattern, Rule, Rules, literal
from torchport_compat.mapping.trace import module_tensors
from torchport_compat.mapping.transforms import Steps
from torchport_compat.mapping.values import assemble, can_read_into, read_into, read_tensor


def placements(network: Network) -> Iterator[tuple[str, Source]]:
    """Each parameter or buffer, with each thing that goes into it."""
    for member, path in network.paths.items():
        if isinstance(member, Layer):
            for key, parts in member.weights.items():
                yield from ((f"{path}.{key}", source) for source in parts)
        elif isinstance(member, Value):
            yield path, Source(member)


def sources_of(network: Network) -> dict[str, list[Source]]:
    """What goes into each parameter or buffer."""
    sources = defaultdict(list)
    for parameter, source in placements(network):
        sources[parameter].append(source)
    return dict(sources)


def find_matches(graph: Graph, network: Network) -> dict[str, list[Match]]:
    """For each of the graph's variables, how what the checkpoint holds becomes parameters."""
    matches = defaultdict(list)
    for parameter, source in placements(network):
        variable = graph.variables.get(source.value.op.name)
        if variable is None or source.value.kind != "Variable":
            continue
        shape: Any = variable.shape
        cut: Steps = ()
        if variable.partition:
            shape, region = variable.partition
            parts = [(axis, part) for axis, part in enumerate(region)]
            cut = tuple(
                {"slice": [a, p.start, p.stop]} for a, p in parts if p != slice(0, shape[a])
            )
        key, steps = variable.key or variable.name, cut + source.steps
        matches[variable.name].append(
            Match(key, parameter, shape, steps, Basis.RULE, source.region)
        )
    return dict(matches)


def make_rules(graph: Graph, network: Network, masks: Mapping[str, str]) -> Rules:
    """The map with which any checkpoint of the run loads into the module."""
    matches = [match for found in find_matches(graph, network).values() for match in found]
    keys = {variable.name: variable.key or variable.name for variable in graph.variables.values()}
    own_masks = {keys[mask]: keys[variable] for variable, mask in masks.items()}
    used = {*(match.variable for match in matches), *own_masks}
    roles = classify(graph.checkpoint) if graph.checkpoint is not None else {}
    others = [k for k, role in roles.items() if role.kind in (Kind.WEIGHT, Kind.MASK)]
    filled = {match.parameter for match in matches}
    return Rules(
        tuple(
            Rule(NamePattern(literal(m.variable)), m.parameter, m.steps, m.region) for m in matches
        ),
        ignore=tuple(NamePattern(literal(key)) for key in others if key not in used),
        keep=tuple(
            map(NamePattern, dict.fromkeys(p for p, _ in placements(network) if p not in filled))
        ),
        masks=own_masks,
    )


def reader(graph: Graph, masks: Mapping[str, str]) -> Callable[[Value], Tensor]:
    """A function that gives the value of a variable or a constant, with its mask applied."""

    def read(value: Value) -> Tensor:
        attrs, name = value.op.attrs, value.op.name
        array = attrs.get("value", attrs.get("frozen"))
        if array is None:
            array = graph.value(name)
            array = array * graph.value(masks[name]).astype(array.dtype) if name in masks else array
        return read_tensor({name: np.require(array, requirements="W")}, name)

    return read


def fill_from_checkpoint(
    module: nn.Module, network: Network, graph: Graph, masks: Mapping[str, str]
) -> None:
    """`fill` with the saved values. Where it can, it holds no second copy of a variable."""
    tensors, sources, checkpoint = module_tensors(module), sources_of(network), graph.checkpoint
    filled = set()
    for name, matches in find_matches(graph, network).items():
        if checkpoint is None or name in masks or (key := graph.variables[name].key) is None:
            continue
        for match in matches:
            target, (source, *others) = tensors[match.parameter], sources[match.parameter]
            is_saved = not (others or graph.variables[name].partition or _given(source.value))
            if is_saved and can_read_into(target, [match], checkpoint.info(key).shape):
                read_into(target, match, checkpoint, key)
                filled.add(match.parameter)
    fill(module, network, reader(graph, masks), skip=filled)


def _given(value: Value) -> bool:
    return any(value.op.attrs.get(key) is not None for key in ("value", "frozen"))


def fill(
    module: nn.Module, network: Network, read: Callable[[Value], Tensor], skip: Container[str] = ()
) -> None:
    """Put the weights, but for those in `skip`, into a module that was made from `network`."""
    tensors = module_tensors(module)
    with torch.no_grad():
        for parameter, parts in sources_of(network).items():
            if parameter not in skip:
                tensors[parameter].copy_(laid_out(parts, read, tensors[parameter]))


def laid_out(parts: list[Source], read: Callable[[Value], Tensor], like: Tensor) -> Tensor:
    """A parameter's value, or its gradient, from those of its sources."""
    matches = [
        Match(str(index), "", (), part.steps, Basis.RULE, part.region)
        for index, part in enumerate(parts)
    ]
    value = assemble(matches, partial(_read_part, parts, read), like)
    if value.shape != like.shape:
        raise ValueError(f"a weight of {list(value.shape)} does not fit {list(like.shape)}")
    return value


def _read_part(parts: list[Source], read: Callable[[Value], Tensor], index: str) -> Tensor:
    return read(parts[int(index)].value)
