"""What each axis of an activation means, and how a reshape carries that on.

TensorFlow flattens a feature map with its channels last, and torch usually with them first. To
tell, each axis is labelled as the module runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Mark(Enum):
    CHANNEL = "channel"
    SPATIAL = "spatial"
    LOST = "lost"  # came from a feature map through an operation that cannot be followed


@dataclass(eq=False)
class Features:
    """A run of features that may be a flattened map.

    Attributes:
        size: How many there are.
        layout: (outer, channels, inner) if torch lays them out so. A dense layer's output gets
            one later, if it is reshaped into a map.
        is_whole: Whether they are all the outputs of a layer, which can then be reordered.
        twin: Features that these were combined with elementwise, and so share a layout with.
    """

    size: int
    layout: tuple[int, int, int] | None = None
    is_whole: bool = True
    twin: "Features | None" = None

    @property
    def root(self) -> "Features":
        features = self
        while features.twin is not None:
            features = features.twin
        return features

    def join(self, other: "Features") -> None:
        mine, theirs = self.root, other.root
        if mine is not theirs and not (mine.layout and theirs.layout):
            mine.layout = mine.layout or theirs.layout
            mine.is_whole &= theirs.is_whole
            theirs.twin = mine


class Flat(NamedTuple):
    """An axis of features, in one run or several that were concatenated."""

    runs: tuple[Features, ...]

    @property
    def holds_map(self) -> bool:
        return any(run.root.layout for run in self.runs)


class AxisPart(NamedTuple):
    """One of the axes that a run of features was reshaped into."""

    features: Features
    place: int
    sizes: tuple[int, ...]


class WeightAxis(NamedTuple):
    """An axis of a parameter."""

    name: str
    axis: int


Label = Mark | Flat | AxisPart | WeightAxis | None
Labels = tuple[Label, ...]


def feature_map(rank: int) -> Labels:
    return (None, Mark.CHANNEL, *[Mark.SPATIAL] * (rank - 2))


def from_map(label: Label) -> bool:
    """Whether losing track of this axis could hide a flatten."""
    return label in (Mark.CHANNEL, Mark.LOST) or (isinstance(label, Flat) and label.holds_map)


def is_plane(labels: Sequence[Label]) -> bool:
    """Whether a tensor has a map's positions but no axis of channels, as one channel of it has."""
    return Mark.SPATIAL in labels and all(label in (None, Mark.SPATIAL) for label in labels)


def resized(label: Label, size: int) -> Label:
    """The label of an axis after it is sliced or padded."""
    if isinstance(label, Flat):
        return Mark.LOST if label.holds_map else Flat((Features(size, is_whole=False),))
    return label


def concatenated(labels: Sequence[Label], sizes: Sequence[int]) -> Label:
    """The label of the axis along which tensors are joined."""
    if Mark.LOST in labels:
        return Mark.LOST
    if not any(isinstance(label, Flat) for label in labels):
        return next((label for label in labels if label is not None), None)
    runs = [
        label.runs if isinstance(label, Flat) else (Features(size, is_whole=False),)
        for label, size in zip(labels, sizes, strict=True)
    ]
    return Flat(tuple(run for some in runs for run in some))


def reshaped(labels: Labels, old: Sequence[int], new: Sequence[int]) -> Labels:
    """The labels after a reshape, which merges and splits runs of neighbouring axes."""
    result: list[Label] = [None] * len(new)
    if 0 in old:
        return tuple(result)
    before = [(size, label) for size, label in zip(old, labels, strict=True) if size != 1]
    after = [axis for axis, size in enumerate(new) if size != 1]
    while before:
        merged, axes = [before.pop(0)], [after.pop(0)]
        while excess := math.prod(s for s, _ in merged) - math.prod(new[axis] for axis in axes):
            if excess < 0:
                merged.append(before.pop(0))
            else:
                axes.append(after.pop(0))
        parts = _split(_merge(merged), tuple(new[axis] for axis in axes))
        for axis, label in zip(axes, parts, strict=True):
            result[axis] = label
    return tuple(result)


def unflattened(labels: Labels) -> Features | None:
    """If a [batch, channels, ...] tensor is a run of features reshaped, give them that layout."""
    channels = labels[1]
    if not isinstance(channels, AxisPart):
        return None
    parts = [p for p in labels[1:] if isinstance(p, AxisPart) and p.features is channels.features]
    if len(parts) != len(channels.sizes):
        return None
    features, sizes, place = channels.features.root, channels.sizes, channels.place
    layout = (math.prod(sizes[:place]), sizes[place], math.prod(sizes[place + 1 :]))
    features.layout = features.layout or layout
    return features


def _merge(axes: list[tuple[int, Label]]) -> Label:
    sizes, labels = [size for size, _ in axes], [label for _, label in axes]
    if all(label is labels[0] for label in labels):
        return labels[0]
    *outer, last = labels
    if isinstance(last, Flat) and last.holds_map and not any(map(from_map, outer)):
        return Flat(last.runs * math.prod(sizes[:-1]))
    if any(from_map(label) and label is not Mark.CHANNEL for label in labels):
        return Mark.LOST
    if Mark.SPATIAL not in labels:
        return Mark.LOST if Mark.CHANNEL in outer and last is None else None
    if Mark.CHANNEL not in labels:  # a dense layer may have been applied at every position
        labels = [Mark.CHANNEL if isinstance(label, Flat) else label for label in labels]
    if Mark.CHANNEL not in labels:
        return Mark.SPATIAL
    start = labels.index(Mark.CHANNEL)
    stop = start + labels.count(Mark.CHANNEL)
    if Mark.CHANNEL in labels[stop:]:
        return Mark.LOST
    layout = (math.prod(sizes[:start]), math.prod(sizes[start:stop]), math.prod(sizes[stop:]))
    return Flat((Features(math.prod(sizes), layout),))


def _split(label: Label, sizes: tuple[int, ...]) -> list[Label]:
    if len(sizes) == 1 or isinstance(label, Mark):
        return [label] * len(sizes)
    if not isinstance(label, Flat):
        return [None] * len(sizes)
    features = label.runs[0].root
    if len(label.runs) > 1:
        if label.holds_map:
            return [Mark.LOST] * len(sizes)
        features = Features(math.prod(sizes), is_whole=False)
    if features.layout is None:
        return [AxisPart(features, place, sizes) for place in range(len(sizes))]
    outer, channels, _ = features.layout
    labels: list[Label] = []
    for place, size in enumerate(sizes):
        start = math.prod(sizes[:place])
        if start * size <= outer or start >= outer * channels:
            labels.append(Mark.SPATIAL)
        else:
            is_inside = outer <= start and start * size <= outer * channels
            labels.append(Mark.CHANNEL if is_inside else Mark.LOST)
    return labels
