"""Which layers a recipe quantizes, and how."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from torchport.nn import RNN
from torchport.quantization.layers import LayerQuantizer
from torchport_compat.errors import suggest
from torchport_compat.recipes.modifiers import Pattern
from torchport_compat.recipes.quantization import (
    LegacyQuantization,
    Precision,
    Quantization,
    Scheme,
    SchemeQuantization,
)
from torchport_compat.torch_utils.torch_internals import BatchNormBase, all_children
from torchport_compat.torch_utils.wrappers import unwrap

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WEIGHTED = (*_CONVOLUTIONS, nn.Linear, nn.Embedding)

# Classes go by name, as in a recipe. A name stands for its subclasses too.
_LEGACY_OUTPUTS = """BatchNorm2d BatchNorm3d ConvTranspose1d ConvTranspose2d ConvTranspose3d ELU
EmbeddingBag GroupNorm Hardswish InstanceNorm1d InstanceNorm2d InstanceNorm3d LayerNorm LeakyReLU
ReLU6""".split()  # noqa: SIM905
_FIXED_OUTPUTS = {"Hardsigmoid": "sigmoid", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_NEVER_QUANTIZED = """Identity Flatten Unflatten Sequential ModuleList ModuleDict ParameterList
ParameterDict FloatFunctional _DropoutNd _Loss Metric""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Block:
    """A layer, or a convolution with the layers that may be fused into it, by their own names."""

    name: str
    layer: nn.Module
    followers: dict[str, nn.Module] = field(default_factory=dict)
    scheme: Scheme = field(default_factory=Scheme)

    @property
    def kinds(self) -> list[str]:
        """The class names that match it, the closest first. A fused block has torch's name."""
        if not self.followers:
            return [kind.__name__ for kind in type(self.layer).__mro__]
        parts = ("ReLU" if isinstance(f, nn.ReLU) else "Bn" for f in self.followers.values())
        return [f"Conv{''.join(parts)}2d"]

    def is_any(self, kinds: Iterable[str]) -> bool:
        return not set(self.kinds).isdisjoint(kinds)


@dataclass(frozen=True)
class Plan:
    """What one modifier does to one network.

    Attributes:
        blocks: Those that round something.
        norms: The batch norms that it may freeze.
        left_float: The weights that it would cover, if their kind of layer could be quantized.
    """

    blocks: list[Block]
    norms: list[nn.Module]
    left_float: list[str]


def make_plan(modifier: Quantization, network: nn.Module, outer: nn.Module | None = None) -> Plan:
    """Find the layers that `modifier` means.

    Its names may be those of `network`, of the `outer` module that holds it, or of one child.

    Raises:
        ConfigError: A name matches nothing, or a layer cannot be quantized as asked.
    """
    layers = dict(_walk(network))
    blocks = list(_blocks(layers, fuse=modifier.fuse))
    prefixes = ["", *(f"{name}." for name in all_children(unwrap(network)))]
    outside = next((name for name, x in _walk(outer or network) if x is unwrap(network)), "")
    names = _Names([*blocks, *map(Block, layers, layers.values())], prefixes, outside)
    if isinstance(modifier, LegacyQuantization):
        covered, planned = _plan_legacy(modifier, blocks, names)
        in_reach = [layer for b in covered for layer in (b.layer, *b.followers.values())]
        covered = [block for block in covered if not block.is_any(modifier.excluded_types)]
    else:
        assert isinstance(modifier, SchemeQuantization)
        covered, planned = _plan_schemes(modifier, blocks, names)
        in_reach = list(layers.values())
    planned = [block for block in planned if block.scheme != Scheme()]
    _check(modifier, covered, planned)
    left_float = [
        f"{block.name}.{name}".lstrip(".")
        for block in covered
        if not isinstance(block.layer, _WEIGHTED)
        for name, parameter in block.layer.named_parameters(recurse=isinstance(block.layer, RNN))
        if not nn.parameter.is_lazy(parameter) and sum(size > 1 for size in parameter.shape) > 1
    ]
    return Plan(planned, [x for x in in_reach if isinstance(x, BatchNormBase)], left_float)


@dataclass(frozen=True)
class _Names:
    """Turns a recipe's names into the network's."""

    blocks: list[Block]
    prefixes: list[str]
    outside: str  # the network's name in the module that holds it

    def resolve(self, patterns: Sequence[Pattern], *, exact: bool) -> dict[Pattern, str | None]:
        """Each name under the reading that finds most. None where it matches no layer's name."""

        def find(name: str) -> str | None:
            known = (block.name for block in self.blocks)
            return name if any(n == name if exact else n.startswith(name) for n in known) else None

        def without(outer: str, name: str) -> str:
            return f"{name}.".removeprefix(f"{outer}.")[:-1]

        readings = [
            {p: find(prefix + without(outer, p.text)) for p in patterns}
            for outer in ("", self.outside, "module")  # the last is DDP's
            for prefix in self.prefixes
        ]
        return max(readings, key=lambda found: sum(name is not None for name in found.values()))

    def refuse(self, modifier: Quantization, pattern: Pattern, remedy: str = "") -> None:
        names = list(dict.fromkeys(block.name for block in self.blocks if block.name))
        hint = suggest(pattern.text, names) or f" Its layers begin: {', '.join(names[:4])}."
        modifier.refuse(f"{pattern.text!r} matches no layer", f"{hint}{remedy}".strip())


def _plan_legacy(
    modifier: LegacyQuantization, blocks: list[Block], names: _Names
) -> tuple[list[Block], list[Block]]:
    """The blocks that the modifier covers, and every block with its scheme."""
    scopes = [""] if modifier.submodules is None else []
    for pattern, name in names.resolve(modifier.submodules or (), exact=True).items():
        if name is None:
            names.refuse(modifier, pattern)
        scopes.append(f"{name}." if name else "")
    covered, planned = [], []
    for block in blocks:
        scheme = Scheme()
        if f"{block.name}.".startswith(tuple(scopes)):
            covered.append(block)
            scheme = _legacy_scheme(modifier, block)
        if isinstance(block.layer, nn.Embedding):
            scheme = replace(scheme, weight=modifier.embeddings)
        planned.append(replace(block, scheme=scheme))
    return covered, planned


def _legacy_scheme(modifier: LegacyQuantization, block: Block) -> Scheme:
    layer, activations = block.layer, modifier.activations
    is_product = isinstance(layer, (*_CONVOLUTIONS, nn.Linear))
    rounded_input = activations if is_product or block.is_any(modifier.input_types) else None
    if block.is_any(modifier.excluded_types):
        return Scheme(rounded_input)
    for kind, observer in _FIXED_OUTPUTS.items():
        if kind in block.kinds:
            return Scheme(rounded_input, output=Precision(observer=observer))
    if isinstance(layer, _CONVOLUTIONS):
        rounds_output = modifier.conv_outputs
    elif isinstance(layer, nn.Linear):
        rounds_output = modifier.linear_outputs
    elif isinstance(layer, nn.Embedding):
        rounds_output = modifier.embedding_outputs
    else:
        rounds_output = block.is_any(_LEGACY_OUTPUTS)
    weight = modifier.weights if is_product else None
    return Scheme(rounded_input, weight, activations if rounds_output else None)


def _plan_schemes(
    modifier: SchemeQuantization, blocks: list[Block], names: _Names
) -> tuple[list[Block], list[Block]]:
    overrides = {override.name: override.scheme for override in modifier.overrides}
    found = names.resolve([*overrides, *modifier.ignore], exact=False)
    kinds = {kind for block in names.blocks for kind in block.kinds}
    for pattern, name in found.items():
        if modifier.strict and name is None and pattern.text not in kinds:
            names.refuse(modifier, pattern, " To allow that, set `strict: false`.")

    def match(block: Block, patterns: Iterable[Pattern]) -> Pattern | None:
        """The longest beginning of its name, or else the closest of its classes."""
        by_name = [p for p in patterns if (n := found[p]) is not None and block.name.startswith(n)]
        by_kind = (p for kind in block.kinds for p in patterns if p.text == kind)
        return max(by_name, key=lambda pattern: len(pattern.text), default=next(by_kind, None))

    covered = [block for block in blocks if match(block, modifier.ignore) is None]
    planned = []
    for block in covered:
        chosen = match(block, overrides)
        scheme = modifier.scheme if chosen is None else overrides[chosen]
        is_named_kind = chosen is not None and chosen.text in block.kinds
        if _children(block.layer) and not isinstance(block.layer, _WEIGHTED):
            if is_named_kind:
                modifier.refuse(
                    f"there is a scheme for the class of {block.name!r}, which holds other layers",
                    "Give the scheme to those layers, by the beginning of their names.",
                )
        elif is_named_kind or not block.is_any(_NEVER_QUANTIZED):
            weight = scheme.weight if isinstance(block.layer, _WEIGHTED) else None
            rounded_input = None if isinstance(block.layer, nn.Embedding) else scheme.input
            planned.append(replace(block, scheme=Scheme(rounded_input, weight, scheme.output)))
    return covered, planned


def _check(modifier: Quantization, covered: list[Block], planned: list[Block]) -> None:
    leave_out = "or leave it out with `submodules` or `ignore`."
    if not planned:
        modifier.refuse(
            "this quantizes no layer of the network",
            "Only layers that are modules, such as nn.Linear, can be quantized.",
        )
    for block in covered:
        if getattr(block.layer, "wrap_qat", False):
            modifier.refuse(
                f"{block.name!r} sets wrap_qat, which torchport does not support",
                f"Remove that attribute, {leave_out}",
            )
    for block in planned:
        if block.scheme.weight and "weight" not in dict(
            block.layer.named_parameters(recurse=False)
        ):
            modifier.refuse(
                f"the weight of {block.name!r} is computed from other parameters",
                f"Remove its parametrization, {leave_out}",
            )
        if isinstance(block.layer, nn.Sequential | nn.ModuleList):
            modifier.refuse(f"{block.name!r} is a container", "Name the layers inside it.")


def _blocks(layers: dict[str, nn.Module], *, fuse: bool) -> Iterator[Block]:
    """A Conv2d takes the BatchNorm2d and the ReLU that its parent registered right after it."""
    waiting = list(layers.items())[::-1]
    while waiting:
        block = Block(*waiting.pop())
        fuses = fuse and isinstance(block.layer, nn.Conv2d)
        for follows in (_is_norm_of, _is_relu) if fuses else ():
            if waiting and follows(waiting[-1][1], block.layer):
                parent, _, name = waiting[-1][0].rpartition(".")
                if parent == block.name.rpartition(".")[0]:
                    block.followers[name] = waiting.pop()[1]
        yield block


def _is_norm_of(layer: nn.Module, convolution: Any) -> bool:
    is_norm = isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats
    return bool(is_norm and layer.num_features == convolution.out_channels)


def _is_relu(layer: nn.Module, convolution: Any) -> bool:
    return isinstance(layer, nn.ReLU)


def _walk(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, without quantizers, and without the wrappers of DDP and compiling."""
    seen, waiting = set(), [("", unwrap(network))]
    while waiting:
        name, layer = waiting.pop()
        if layer not in seen:
            seen.add(layer)
            yield name, layer
            children = reversed(_children(layer).items())
            waiting += [(f"{name}.{own}".lstrip("."), unwrap(child)) for own, child in children]


def _children(layer: nn.Module) -> dict[str, nn.Module]:
    if isinstance(layer, RNN):  # one layer, like torch's own: ONNX runs its loop as a whole
        return {}
    return {n: c for n, c in all_children(layer).items() if not isinstance(c, LayerQuantizer)}
