"""Deciding which of the checkpoint's layers is which of the module's.

Only layers of one shape compete. Among them, names decide first, then what feeds what, and last
the order. Where none of these decides, the layers are left unpaired and reported as ambiguous.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from enum import StrEnum
from itertools import pairwise

from torchport_compat.mapping.flow import Flow
from torchport_compat.mapping.layers import Layer, LayerKind, squeeze
from torchport_compat.mapping.match_by_name import Candidates, by_roles, narrow, same_named
from torchport_compat.mapping.ordering import Ordering, is_order_guessed


class Basis(StrEnum):
    """What a match rests on."""

    RULE = "rule"
    NAME = "name"
    SHAPE = "shape"  # no other layer fits
    GRAPH = "graph"  # fed by, or feeding, layers that are already matched
    ORDER = "order"


def shape_keys(layer: Layer) -> tuple[Hashable, Hashable, Hashable]:
    """What two layers must have in common to be paired: strictly, loosely, and at least."""
    shape = layer.ports[0].shape
    if layer.kind is LayerKind.RECURRENT:
        recurrent = layer.port("recurrent") or layer.ports[0]
        rows = shape[0] + recurrent.shape[0]
        fused = (LayerKind.KERNEL, squeeze((rows, shape[-1])))
        return (layer.kind, shape, recurrent.shape), fused, layer
    if layer.kind is LayerKind.KERNEL:
        return (layer.kind, shape), (layer.kind, squeeze(shape)), tuple(sorted(squeeze(shape)))
    loose = (layer.kind, squeeze(shape))
    return (*loose, layer.port("mean") is not None), loose, layer


class Pairing:
    """Pairs layers as far as the evidence goes.

    Attributes:
        partners: Each paired layer's partner, in both directions.
        bases: What each target's pairing rests on.
        ambiguous: Groups of layers that fit each other, where nothing says which is which.
        misfits: Pairs that are called alike but differ in shape.
        branches: Targets that were paired by order, though they lie on different branches.
        guessed: Sources that were paired by an order which their file does not record.
    """

    def __init__(
        self, sources: Sequence[Layer], targets: Sequence[Layer], flow: Flow | None = None
    ) -> None:
        """`targets` come in declared order, and `flow` is that of a run of their module."""
        self._sources, self._targets, self._flow = sources, targets, flow or Flow()
        self.branches: list[Layer] = []
        self.guessed: list[Layer] = []
        self.partners: dict[Layer, Layer] = {}
        self.bases: dict[Layer, Basis] = {}
        self.ambiguous: list[Candidates] = []
        self.mismatched_layers: list[tuple[Layer, Layer]] = []
        self._ordering = Ordering(targets, self.partners, self._flow)
        self._groups: dict[Layer, int] = {}
        self._children: list[dict[Layer | None, list[Layer]]] = [
            _children_of(side) for side in (sources, targets)
        ]

    def pair(self, source: Layer, target: Layer, basis: Basis) -> None:
        if source not in self.partners and target not in self.partners:
            self.partners[source], self.partners[target] = target, source
            self.bases[target] = basis
            self._ordering.note(source, target)

    def take_as_given(self, source: Layer, target: Layer) -> None:
        """Note a rule's pair. Rules may send one source to several targets."""
        self.partners[source], self.partners[target] = target, source
        self.bases[target] = Basis.RULE
        self._ordering.note(source, target)

    def pair_by_name(self) -> None:
        for source, target in same_named(self._sources, self._targets):
            keys = zip(shape_keys(source), shape_keys(target), strict=True)
            if any(a == b for a, b in list(keys)[: 2 + target.free_layout]):
                self.pair(source, target, Basis.NAME)
            elif source.kind is target.kind:
                self.mismatched_layers.append((source, target))

    def pair_by_shape(self, *, use_order: bool = True) -> None:
        for level in range(3):
            groups = [part for group in self._candidates(level) for part in narrow(group)]
            self._resolve(groups, use_order)
            left = [Candidates(self.unpaired(a), self.unpaired(b)) for a, b, _ in groups]
            self._resolve([part for group in left for part in by_roles(group)], use_order)
        if use_order:
            self._pair_successors()
        groups = [part for group in self._candidates(1) for part in narrow(group)]
        self.ambiguous = [group for group in groups if group.sources and group.targets]

    def unpaired(self, layers: Iterable[Layer]) -> list[Layer]:
        return [layer for layer in layers if layer not in self.partners]

    def in_run_order(self, targets: Iterable[Layer]) -> list[Layer]:
        return sorted(targets, key=self._ordering.when)

    def line_up(
        self, sources: Sequence[Layer], targets: Sequence[Layer]
    ) -> tuple[list[Layer], list[Layer]] | None:
        return self._ordering.line_up(sources, targets)

    def _candidates(self, level: int) -> list[Candidates]:
        groups: dict[Hashable, Candidates] = defaultdict(lambda: Candidates([], []))
        for source in self.unpaired(self._sources):
            groups[shape_keys(source)[level]].sources.append(source)
        for target in self.unpaired(self._targets):
            if level < 2 or target.free_layout:
                groups[shape_keys(target)[level]].targets.append(target)
        return [group for group in groups.values() if group.sources and group.targets]

    def _resolve(self, groups: list[Candidates], use_order: bool) -> None:
        groups = [group for group in groups if group.sources and group.targets]
        if not groups:
            return
        self._groups = {x: i for i, g in enumerate(groups) for x in (*g.sources, *g.targets)}
        for sources, targets, named in groups:
            if len(sources) == len(targets) == 1:
                self.pair(sources[0], targets[0], Basis.NAME if named else Basis.SHAPE)
        self._spread([None, *self.bases])
        # Kernels go first, because each norm follows the kernel that feeds it.
        groups = sorted(groups, key=self._priority)
        while groups:
            left = [group for group in groups if not self._settle(group, use_order)]
            groups = left if len(left) < len(groups) else []

    def _priority(self, group: Candidates) -> tuple[bool, float]:
        return group.targets[0].kind is LayerKind.NORM, min(map(self._ordering.when, group.targets))

    def _settle(self, group: Candidates, use_order: bool) -> bool:
        """Pair what is left of a group by elimination or by order. Says whether it could."""
        sources, targets = self.unpaired(group.sources), self.unpaired(group.targets)
        if not sources or len(sources) != len(targets):
            return not sources or not targets
        basis = Basis.ORDER
        if len(sources) == 1:
            is_sure = all(self.bases.get(t) is not Basis.ORDER for t in group.targets)
            lines, basis = (sources, targets), Basis.SHAPE if is_sure else Basis.ORDER
        elif found := use_order and self._ordering.line_up(sources, targets):
            lines = found
            self.guessed += [x for xs in pairwise(lines[0]) if is_order_guessed(*xs) for x in xs]
            if targets[0].kind is not LayerKind.NORM:
                self.branches += [x for xs in self._flow.side_by_side(lines[1]) for x in xs]
        else:
            return False
        # Each pair may settle others through the graph, so the two lines are walked separately.
        waiting = iter(lines[0])
        for target in lines[1]:
            if target not in self.partners:
                source = next(s for s in waiting if s not in self.partners)
                self.pair(source, target, basis)
                self._spread([target])
        return True

    def _spread(self, pending: list[Layer | None]) -> None:
        """From paired targets (None is the input), pair neighbours that have only one fit."""
        theirs, ours = self._children
        while pending:
            target = pending.pop()
            source = self.partners[target] if target else None
            neighbours: list[tuple[Sequence[Layer], Sequence[Layer]]] = [
                (theirs.get(source, ()), ours.get(target, ()))
            ]
            if source and target:
                neighbours.append((source.parents or (), target.parents or ()))
            is_guess = target is not None and self.bases[target] is Basis.ORDER
            for sources, targets in neighbours:
                for pair in self._lone_fits(sources, targets) if sources and targets else ():
                    self.pair(*pair, Basis.ORDER if is_guess else Basis.GRAPH)
                    pending.append(pair[1])

    def _lone_fits(
        self, sources: Sequence[Layer], targets: Sequence[Layer]
    ) -> list[tuple[Layer, Layer]]:
        groups: dict[int, Candidates] = defaultdict(lambda: Candidates([], []))
        for index, side in enumerate((sources, targets)):
            for layer in self.unpaired(side):
                if layer in self._groups:
                    group = groups[self._groups[layer]]
                    (group.targets if index else group.sources).append(layer)
        parts = [part for group in groups.values() for part in _by_activation(group)]
        return [(a[0], b[0]) for a, b, _ in parts if len(a) == len(b) == 1]

    def _pair_successors(self) -> None:
        """Where one side has more layers of a shape, walk on from the last pair on both sides.

        This is what finds a backbone in a checkpoint that also holds a head.
        """
        uneven = {x for a, b, _ in self._candidates(1) if len(a) != len(b) for x in b}
        rivals = {
            layer: index
            for index, (sources, targets, _) in enumerate(self._candidates(0))
            if targets[0] in uneven and self.line_up(sources, targets)
            for layer in (*sources, *targets)
        }
        for kind in LayerKind if rivals else ():
            sources = [source for source in self._sources if source.kind is kind]
            sources.sort(key=lambda s: math.inf if s.position is None else s.position)
            following = {
                last: source
                for last, source in zip([None, *sources], sources, strict=False)
                if last is None or self._ordering.comes_before(last, source)
            }
            targets = self.in_run_order(t for t in self._targets if t.kind is kind)
            for before, target in zip([None, *targets], targets, strict=False):
                is_next = before is None or before in self.partners
                source = following.get(before and self.partners[before]) if is_next else None
                if source and source in rivals and rivals[source] == rivals.get(target):
                    self.pair(source, target, Basis.ORDER)


def _by_activation(group: Candidates) -> list[Candidates]:
    """Tell neighbours apart by their activations, as a gate from its value, if both sides agree."""
    theirs, ours = (Counter(x.activation for x in side) for side in (group.sources, group.targets))
    if theirs != ours:
        return [group]
    return [
        Candidates(
            [source for source in group.sources if source.activation == activation],
            [target for target in group.targets if target.activation == activation],
        )
        for activation in theirs
    ]


def _children_of(layers: Sequence[Layer]) -> dict[Layer | None, list[Layer]]:
    children: dict[Layer | None, list[Layer]] = defaultdict(list)
    for layer in layers:
        for parent in layer.parents or ([None] if layer.parents == () else []):
            children[parent].append(layer)
    return children
