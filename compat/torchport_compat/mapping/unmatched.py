"""What remains once layers are paired: lone tensors, and layers that should fit but do not."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from torchport_compat.checkpoint.roles import Kind, Role
from torchport_compat.mapping.checkpoint_metadata import split_name
from torchport_compat.mapping.layers import Layer, LayerKind, Port, squeeze
from torchport_compat.mapping.match_by_name import same_named
from torchport_compat.mapping.pairing import Basis, Pairing
from torchport_compat.mapping.plan import Ambiguity
from torchport_compat.mapping.transforms import Shape

Pair = tuple[Layer, Layer, Basis]


def alone(layer: Layer, port: Port) -> Layer:
    """One of a layer's tensors, as a layer of its own."""
    return replace(
        layer, name=port.name, kind=LayerKind.TENSOR, ports=[port], cell=None, parents=None
    )


def spare_variables(
    shapes: Mapping[str, Shape], roles: Mapping[str, Role], ignored: Collection[str]
) -> list[Layer]:
    """The counters and other variables that are not weights, but that a rule may ask for."""
    names = [n for n, role in roles.items() if role.kind in (Kind.COUNTER, Kind.OTHER)]
    return [_lone(name, split_name(name), shapes[name]) for name in names if name not in ignored]


def spare_buffers(shapes: Mapping[str, Shape], targets: Sequence[Layer]) -> list[Layer]:
    """The buffers that belong to no layer. They need no variable, but may have one."""
    known = {port.name for layer in targets for port in layer.ports}
    return [
        _lone(name, tuple(name.split(".")), shape)
        for name, shape in shapes.items()
        if name not in known and not name.endswith("num_batches_tracked")
    ]


def pair_tensors(
    sources: Sequence[Layer],
    targets: Sequence[Layer],
    buffers: Sequence[Layer],
    settled: Collection[str],
) -> tuple[list[Pair], list[Ambiguity]]:
    """Pair the tensors that are left, where at least one of the two belongs to no layer."""
    theirs, ours = _unsettled(sources, settled), _unsettled(targets, settled)
    pairs, ambiguous = [], []
    vectors = [[x for x in side if len(squeeze(x.ports[0].shape)) < 2] for side in (theirs, ours)]
    if any(is_lone for side in (theirs, ours) for is_lone in side.values()):
        pairing = Pairing(vectors[0], vectors[1])
        pairing.pair_by_name()
        pairing.pair_by_shape(use_order=False)
        # Nothing says whether hand-made variables came as gamma, beta or as beta, gamma.
        roles = [{t.ports[0].role or "bias" for t in group.targets} for group in pairing.ambiguous]
        if all(len(found) == 1 for found in roles):
            pairing.pair_by_shape()
        for target, basis in pairing.bases.items():
            source = pairing.partners[target]
            if (theirs[source] or ours[target]) and _roles_agree(source, target):
                pairs.append((source, target, basis))
        ambiguous = [
            Ambiguity(group.sources, group.targets)
            for group in pairing.ambiguous
            if any(map(theirs.get, group.sources)) or any(map(ours.get, group.targets))
        ]
    taken = {source for source, _, _ in pairs}
    left = [source for source, is_lone in theirs.items() if is_lone and source not in taken]
    spare = [buffer for buffer in buffers if buffer.name not in settled]
    pairs += [(source, buffer, Basis.NAME) for source, buffer in same_named(left, spare)]
    return pairs, ambiguous


def pair_buffers(
    sources: Sequence[Layer], buffers: Sequence[Layer], settled: Collection[str]
) -> Iterator[tuple[Layer, Layer]]:
    """Pair a lone variable with a buffer, where no other of either has that shape."""
    lone = [source for source, is_lone in _unsettled(sources, settled).items() if is_lone]
    spare = [buffer for buffer in buffers if buffer.name not in settled]
    for shape in dict.fromkeys(squeeze(source.ports[0].shape) for source in lone):
        theirs, ours = (
            [x for x in xs if squeeze(x.ports[0].shape) == shape] for xs in (lone, spare)
        )
        if len(theirs) == len(ours) == 1 and len(shape) == 1:
            yield theirs[0], ours[0]


def mismatched_layers(
    sources: Sequence[Layer], targets: Sequence[Layer], pairing: Pairing, settled: Collection[str]
) -> Iterator[Pair]:
    """Layers that are evidently meant for each other, so that the error can name both shapes."""
    taken = {x for group in pairing.ambiguous for x in (*group.sources, *group.targets)}
    taken |= {x for x in (*sources, *targets) if any(port.name in settled for port in x.ports)}
    for source, target in pairing.mismatched_layers:
        if source not in taken and target not in taken:
            taken |= {source, target}
            yield source, target, Basis.NAME
    for kind in LayerKind:
        theirs, ours = (
            [x for x in side if x.kind is kind and x not in taken] for side in (sources, targets)
        )
        if theirs and len(theirs) == len(ours) and (lines := pairing.line_up(theirs, ours)):
            yield from ((a, b, Basis.ORDER) for a, b in zip(*lines, strict=True))


def _lone(name: str, path: tuple[str, ...], shape: Shape) -> Layer:
    return Layer(name, path, LayerKind.TENSOR, [Port(name, "", shape)])


def _unsettled(layers: Sequence[Layer], settled: Collection[str]) -> dict[Layer, bool]:
    """Each tensor that is left, and whether it was on its own from the start."""
    return {
        alone(layer, port): len(layer.ports) == 1 and layer.form is None
        for layer in layers
        for port in layer.ports
        if port.name not in settled and layer.cell is None
    }


def _roles_agree(source: Layer, target: Layer) -> bool:
    roles = {source.ports[0].role, target.ports[0].role} - {""}
    return len(roles) < 2 or roles == {"kernel", "scale"}
