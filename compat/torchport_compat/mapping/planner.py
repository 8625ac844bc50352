"""Making a plan from a checkpoint's variables and a module's parameters. No values are read."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from torchport_compat.checkpoint.roles import Kind, Role
from torchport_compat.errors import ConfigError, suggest
from torchport_compat.mapping import unmatched
from torchport_compat.mapping.checkpoint_metadata import CheckpointMetadata
from torchport_compat.mapping.flatten import declared_flattens
from torchport_compat.mapping.flow import Flow
from torchport_compat.mapping.layers import Layer, LayerKind
from torchport_compat.mapping.match_tensors import TensorMatcher
from torchport_compat.mapping.observer import Trace
from torchport_compat.mapping.overrides import Overrides, select
from torchport_compat.mapping.pairing import Basis, Pairing
from torchport_compat.mapping.plan import Ambiguity, MappingPlan, Match, Mismatch
from torchport_compat.mapping.plan_warnings import (
    layout_warnings,
    matching_warnings,
    order_warnings,
)
from torchport_compat.mapping.rules import Rules
from torchport_compat.mapping.sources import source_layers
from torchport_compat.mapping.spectral_norm import pair_vectors
from torchport_compat.mapping.targets import target_layers
from torchport_compat.mapping.trace import module_tensors
from torchport_compat.mapping.transforms import Shape


@dataclass(frozen=True)
class Variables:
    """A checkpoint without its values: each tensor's shape and role, and the other evidence."""

    shapes: Mapping[str, Shape]
    roles: Mapping[str, Role]
    metadata: CheckpointMetadata


def make_plan(
    variables: Variables,
    module: nn.Module,
    trace: Trace | None,
    rules: Rules,
    *,
    scope: str | None = None,
    forget_bias: float | None = None,
) -> MappingPlan:
    """Match the checkpoint's weights to the module's parameters.

    Args:
        variables: The checkpoint's side.
        module: The module's side. It is not changed.
        trace: A run of the module, if there were example inputs.
        rules: The user's rules.
        scope: If given, only variables under this scope are considered.
        forget_bias: The constant in TensorFlow 1's LSTM cells, in place of what the graph says.
    """
    tensors = module_tensors(module)
    plan = MappingPlan(kept=select(rules.keep, tensors, "parameter"))
    plan.ignored = select(rules.ignore, variables.shapes, "variable")
    weights = _weights(variables, scope, plan)
    kept = set(plan.kept)
    sources = source_layers(weights, variables.metadata)
    targets = whole_targets = _without(target_layers(module, tensors, trace), kept)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in kept}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    seen = trace or declared_flattens(module)
    matcher = TensorMatcher(variables.shapes, shapes, seen, variables.metadata.graph, forget_bias)

    # Counters and other buffers take part only if a rule or a name calls for them.
    named = {rule.source.text for rule in rules.rules if rule.source.is_literal}
    roles = {  # a mask or a moving average that a rule names is a plain variable
        name: Role(Kind.OTHER) if role.kind is not Kind.WEIGHT and name in named else role
        for name, role in variables.roles.items()
    }
    spare_sources = unmatched.spare_variables(variables.shapes, roles, plan.ignored)
    spare_targets = unmatched.spare_buffers(shapes, targets)
    overrides = Overrides([*sources, *spare_sources], [*targets, *spare_targets], matcher)
    for rule in rules.rules:
        overrides.apply(rule)
    usage = _Usage(plan, matcher, overrides.matches)

    sources, targets = _without(sources, usage.ruled), _without(targets, usage.ruled)
    for target, source in overrides.pairs.items():
        usage.bind(source, target, Basis.RULE)
    pairing = _pair_layers(sources, targets, seen.flow, usage)
    _pair_lone_tensors(sources, targets, spare_targets, pairing, usage)

    plan.unused = [name for name in weights if name not in usage.settled]
    _account_for_parameters(targets, tensors, plan, usage.settled)
    _attach_masks(variables, weights, rules, plan)
    plan.warnings += layout_warnings(plan, whole_targets, trace, matcher, overrides.stated)
    plan.warnings += order_warnings(pairing, seen.flow)
    plan.warnings += matching_warnings(plan, targets, matcher)
    place = {name: index for index, name in enumerate(tensors)}
    plan.matches.sort(key=lambda match: place[match.parameter])
    return plan


class _Usage:
    """Enters outcomes in the plan, and never over what a rule has said."""

    def __init__(self, plan: MappingPlan, matcher: TensorMatcher, ruled: Sequence[Match]) -> None:
        self.plan, self._matcher = plan, matcher
        plan.matches += ruled
        self._parameters = {match.parameter for match in ruled}
        self.ruled = self._parameters | {match.variable for match in ruled}
        self.settled = set(self.ruled)

    def bind(self, source: Layer, target: Layer, basis: Basis) -> None:
        self.plan.pairs.append((source, target))
        for outcome in self._matcher.bind(source, target, basis):
            is_shared = source.cell is not None  # a fused kernel also feeds other parameters
            if outcome.parameter in self._parameters:
                continue
            if outcome.variable in self.ruled and not is_shared:
                continue
            self.settled.update((outcome.variable, outcome.parameter))
            if isinstance(outcome, Mismatch):
                self.plan.mismatched.append(outcome)
            else:
                self.plan.matches.append(outcome)


def _weights(variables: Variables, scope: str | None, plan: MappingPlan) -> dict[str, Shape]:
    names = [name for name, role in variables.roles.items() if role.kind is Kind.WEIGHT]
    if scope and (scope := scope.strip("/")):
        inside = {name for name in names if f"{name}/".replace("\\", "/").startswith(f"{scope}/")}
        if not inside:
            scopes = {name[:at] for name in names for at, char in enumerate(name) if char == "/"}
            raise ConfigError(f"No weight lies under the scope {scope!r}.{suggest(scope, scopes)}")
        plan.ignored = list(dict.fromkeys(plan.ignored + [n for n in names if n not in inside]))
    ignored = set(plan.ignored)
    return {name: variables.shapes[name] for name in names if name not in ignored}


def _without(layers: Iterable[Layer], names: Collection[str]) -> list[Layer]:
    """Take the named tensors out of the layers. What has lost its kernel is a lone tensor."""
    left = []
    for layer in layers:
        ports = [port for port in layer.ports if port.name not in names]
        if ports and layer.kind is not LayerKind.NORM and ports[0] is not layer.ports[0]:
            left += [unmatched.alone(layer, port) for port in ports]
        elif ports:
            left.append(layer if len(ports) == len(layer.ports) else replace(layer, ports=ports))
    return left


def _pair_layers(
    sources: Sequence[Layer], targets: Sequence[Layer], flow: Flow, usage: _Usage
) -> Pairing:
    def is_open(layer: Layer) -> bool:
        return layer.kind is not LayerKind.TENSOR and layer.ports[0].name not in usage.settled

    ruled = {layer for pair in usage.plan.pairs for layer in pair}
    sources, targets = ([x for x in xs if x in ruled or is_open(x)] for xs in (sources, targets))
    pairing = Pairing(sources, targets, flow)
    for source, target in usage.plan.pairs:
        pairing.take_as_given(source, target)
    pairing.pair_by_name()
    pairing.pair_by_shape()
    for target, basis in pairing.bases.items():
        if basis is not Basis.RULE:
            usage.bind(pairing.partners[target], target, basis)
    for theirs, ours, _ in pairing.ambiguous:
        usage.plan.ambiguous.append(Ambiguity(theirs, pairing.in_run_order(ours)))
    return pairing


def _pair_lone_tensors(
    sources: Sequence[Layer],
    targets: Sequence[Layer],
    buffers: Sequence[Layer],
    layers: Pairing,
    usage: _Usage,
) -> None:
    """Pair the vectors and scalars that are left, then explain the layers that are."""
    unpaired = [source for source in sources if source.ports[0].name not in usage.settled]
    for source, buffer in pair_vectors(list(usage.plan.pairs), unpaired, buffers):
        usage.bind(unmatched.alone(source, source.ports[0]), buffer, Basis.NAME)
    undecided = {p.name for a, b, _ in layers.ambiguous for x in (*a, *b) for p in x.ports}
    pairs, ambiguous = unmatched.pair_tensors(sources, targets, buffers, usage.settled | undecided)
    for source, target, basis in pairs:
        usage.bind(source, target, basis)
    usage.plan.ambiguous += ambiguous
    undecided |= {p.name for a, b in ambiguous for x in (*a, *b) for p in x.ports}
    for source, buffer in unmatched.pair_buffers(sources, buffers, usage.settled | undecided):
        usage.bind(source, buffer, Basis.SHAPE)
        usage.plan.warnings.append(
            f"{source.label} went into the buffer {buffer.name}, the only one of its shape. "
            "Confirm that with a rule, or ignore the variable."
        )
    for source, target, basis in unmatched.mismatched_layers(
        sources, targets, layers, usage.settled
    ):
        usage.bind(source, target, basis)


def _account_for_parameters(
    targets: Sequence[Layer],
    tensors: Mapping[str, Tensor],
    plan: MappingPlan,
    settled: Collection[str],
) -> None:
    loaded = {target.name for _, target in plan.pairs}
    for layer in targets:
        for port in layer.ports:
            if port.name in settled or port.name in plan.constants:
                continue
            neutral = {"scale": 1.0, "bias": 0.0}.get(port.role)
            tensor = tensors[port.name]
            if port.role == "recurrent_bias" and layer.name in loaded:
                plan.constants[port.name] = 0.0
            elif neutral is not None and not tensor.requires_grad and (tensor == neutral).all():
                plan.constants[port.name] = neutral
            else:
                plan.missing.append(port.name)
    filled: dict[str, int] = defaultdict(int)
    for match in plan.matches:
        if match.region and not match.adds:
            axis, start, stop = match.region
            tensor = tensors[match.parameter]
            filled[match.parameter] += tensor.narrow(axis, start, stop - start).numel()
    partial = [name for name, count in filled.items() if count < tensors[name].numel()]
    # A CuDNN GRU has a recurrent bias for its candidate alone.
    biases = {p.name for _, x in plan.pairs for p in x.ports if p.role == "recurrent_bias"}
    plan.zero_filled = [name for name in partial if name in biases and "bias_hh" in name]
    partial = [name for name in partial if name not in plan.zero_filled]
    plan.missing = list(dict.fromkeys(plan.missing + partial))


def _attach_masks(
    variables: Variables, weights: Mapping[str, Shape], rules: Rules, plan: MappingPlan
) -> None:
    for name in (*rules.masks, *rules.masks.values()):
        if name not in variables.shapes:
            hint = suggest(name, variables.shapes)
            raise ConfigError(f"The map's `masks` names {name!r}, which is not a variable.{hint}")
    masks = [name for name, role in variables.roles.items() if role.kind is Kind.MASK]
    graph = variables.metadata.graph
    ignored = {*plan.ignored, *(match.variable for match in plan.matches)}
    for mask in (name for name in dict.fromkeys([*masks, *rules.masks]) if name not in ignored):
        owner, shape = rules.masks.get(mask) or variables.roles[mask].owner, variables.shapes[mask]
        near = graph.uses[mask].partners if graph and mask in graph.uses else variables.roles
        fitting = [
            name
            for name in ([owner] if owner else near)
            if variables.roles.get(name) == Role(Kind.WEIGHT) and variables.shapes[name] == shape
        ]
        if len(fitting) == 1:
            plan.masks.setdefault(fitting[0], []).append(mask)
            plan.unused = [name for name in plan.unused if name != mask]
        elif not fitting or any(name in weights for name in fitting):
            plan.unused.append(mask)
