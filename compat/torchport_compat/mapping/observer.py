"""Watching a module's operations, to see when and how each of its parameters is used."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from torchport_compat.mapping import axes
from torchport_compat.mapping.axes import Features, Flat, Label, Labels, Mark, WeightAxis
from torchport_compat.mapping.flow import CONSTANT, INPUT, Flow, FlowValue
from torchport_compat.mapping.windows import (
    Padding,
    Window,
    convolution_window,
    padding_of,
    pool_window,
)
from torchport_compat.torch_utils import trees
from torchport_compat.torch_utils.torch_internals import DispatchMode, view_base

_FAMILIES = {
    "reshape": "view _unsafe_view _reshape_alias squeeze unsqueeze",
    "permute": "permute transpose t",
    "product": "mm addmm bmm baddbmm",
    "convolution": "convolution _convolution",
    "look_up": "embedding _embedding_bag _embedding_bag_forward_only",
    "recurrence": "mkldnn_rnn_layer _cudnn_rnn miopen_rnn",
    "concatenate": "cat",
    "stack": "stack",
    "reduce": "select unbind mean sum amax amin max min std var logsumexp",
    "shuffle": "index index_select gather flip roll",
    "pixels": "pixel_shuffle pixel_unshuffle",
    "regroup": "channel_shuffle native_channel_shuffle",
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names.split()}


@dataclass
class Trace:
    """What one run of the module showed. Everything is keyed by parameter name.

    Attributes:
        layouts: For a kernel, its axes in the order in which TensorFlow would hold them.
        forms: Whether a kernel served as "dense", "conv", "transposed" or "embedding".
        meets: For each axis of a parameter, the label of the activation's axis that it met.
        windows: How each convolution was padded.
        pools: The same for each pool, in order.
        unchecked: Parameters next to a flatten whose order could not be followed.
        shuffles: A warning for each pixel shuffle whose channels are not in TensorFlow's order.
    """

    flow: Flow = field(default_factory=Flow)
    layouts: dict[str, tuple[int, ...]] = field(default_factory=dict)
    forms: dict[str, str] = field(default_factory=dict)
    meets: dict[str, dict[int, Label]] = field(default_factory=dict)
    windows: dict[str, Window] = field(default_factory=dict)
    pools: list[Window] = field(default_factory=list)
    unchecked: set[str] = field(default_factory=set)
    shuffles: dict[int, str] = field(default_factory=dict)


class _Known(NamedTuple):
    tensor: Tensor  # held so that its id is not used again
    value: FlowValue
    labels: Labels
    padding: Padding = ()


class Observer(DispatchMode):
    """Fills a `Trace`. It sees torch's primitive operations, however the module spells them."""

    def __init__(self, weights: Mapping[str, Tensor], inputs: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self._known = {id(x): _Known(x, INPUT, (None,) * x.ndim) for x in inputs}
        self._unreachable_map = False
        self._regrouped: set[int] = set()
        for name, weight in weights.items():
            labels = tuple(WeightAxis(name, axis) for axis in range(weight.ndim))
            self._known[id(weight)] = _Known(weight, FlowValue(weights=(name,)), labels)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        operands = [self._look(x) for x in trees.tensors((args, kwargs))]
        result = func(*args, **(kwargs or {}))
        outputs = list(trees.tensors(result))
        name, family = _identify(func)
        if not outputs or not operands or name.startswith("new_") or name.endswith("_like"):
            return result
        is_layer = family in ("product", "convolution", "look_up")
        value = self.trace.flow.apply([x.value for x in operands], name, is_layer=is_layer)
        padding = padding_of(args[1]) if family == "pad" else ()
        padding = operands[0].padding if name == "unsqueeze" else padding  # as 1-D pools do
        if name.startswith(("max_pool", "avg_pool")) and value.node is not None:
            self.trace.pools.append(pool_window(name, args, outputs[0], operands[0].padding))
        for output in outputs:
            try:
                labels = getattr(self, f"_{family}", self._elementwise)(operands, output, args)
            except (IndexError, TypeError, ValueError):  # an overload with other arguments
                labels = (Mark.LOST,) * output.ndim
            self._known[id(output)] = _Known(output, value, labels, padding)
        if name == "copy_" and (whole := view_base(result)) is not None:
            self._fill(whole, operands[1])
        return result

    def _fill(self, whole: Tensor, part: _Known) -> None:
        """Note that `part` was written into a slice of `whole`."""
        known = self._look(whole)
        value, labels = self.trace.flow.apply([known.value, part.value], "copy"), known.labels
        if not any(labels) and any(isinstance(x, Mark) or axes.from_map(x) for x in part.labels):
            labels = (Mark.LOST,) * whole.ndim
        self._known[id(whole)] = _Known(whole, value, labels)

    def _look(self, tensor: Tensor) -> _Known:
        known = self._known.get(id(tensor))
        if known is None or len(known.labels) != tensor.ndim:
            return _Known(tensor, known.value if known else CONSTANT, (None,) * tensor.ndim)
        return known

    def _meet(self, weight: Label, other: Label) -> None:
        if isinstance(weight, WeightAxis) and not isinstance(other, WeightAxis | None):
            self.trace.meets.setdefault(weight.name, {}).setdefault(weight.axis, other)
            if other is Mark.LOST:
                self.trace.unchecked.add(weight.name)

    def _use(self, form: str, labels: Sequence[Label]) -> str | None:
        """Note a kernel whose axes, in TensorFlow's order, have these labels."""
        found = [label for label in labels if isinstance(label, WeightAxis)]
        if not found:
            return None
        name = found[0].name
        self.trace.forms.setdefault(name, form)
        self.trace.layouts.setdefault(name, tuple(x.axis for x in found if x.name == name))
        return name

    def _outputs_of(self, label: Label, size: int) -> Label:
        if not isinstance(label, WeightAxis):
            return label
        met = self.trace.meets.get(label.name, {}).get(label.axis)
        features = met if isinstance(met, Flat) else Flat((Features(size),))
        self._meet(label, features)
        return features

    def _combine(self, labels: Iterable[Label]) -> Label:
        """The label of an axis along which operands meet element by element."""
        found = [label for label in labels if label is not None]
        if len(found) < 2:
            return found[0] if found else None
        chosen = max(found, key=lambda x: (axes.from_map(x), not isinstance(x, WeightAxis)))
        for label in found:
            self._meet(label, chosen)
            if isinstance(label, Flat) and isinstance(chosen, Flat):
                for mine, theirs in zip(chosen.runs, label.runs, strict=False):
                    if mine.size == theirs.size:
                        mine.join(theirs)
        return chosen

    def _as_map(self, labels: Labels) -> None:
        features = axes.unflattened(labels)
        if features and features.layout and not features.is_whole and features.layout[2] > 1:
            self._unreachable_map = True

    # One method for each family of operations. Each returns the labels of `output`.

    def _elementwise(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        rank, shape = output.ndim, output.shape
        if len(operands) == 1 and operands[0].tensor.shape == shape:
            return operands[0].labels
        found: list[list[Label]] = [[] for _ in range(rank)]
        for tensor, _, labels, _ in operands:
            offset = rank - tensor.ndim
            sizes = zip(tensor.shape, shape[offset:], strict=False)
            if offset < 0 or (offset and any(old not in (1, new) for old, new in sizes)):
                if any(map(axes.from_map, labels)):
                    return (Mark.LOST,) * rank
                continue
            for axis, (label, size) in enumerate(zip(labels, tensor.shape, strict=True), offset):
                if size == shape[axis]:
                    found[axis].append(label)
                elif size != 1 or label is Mark.SPATIAL:
                    found[axis].append(axes.resized(label, shape[axis]))
        return tuple(map(self._combine, found))

    def _reshape(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        source = operands[0]
        if source.tensor.numel() != output.numel() or source.tensor.shape == output.shape:
            return self._elementwise(operands, output, args)
        shape = source.tensor.shape
        is_image = len(shape) > 3 and 1 < shape[1] <= 4 and shape[1] < shape[-1]
        if is_image and source.value == INPUT and not any(source.labels) and output.ndim == 2:
            # Nothing says whether TensorFlow was given these images channels-first too.
            return None, Mark.LOST if output.shape[1] == shape[1:].numel() else None
        return axes.reshaped(source.labels, shape, output.shape)

    def _permute(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        labels = list(operands[0].labels)
        if len(args) == 2:
            return tuple(labels[axis] for axis in args[1])
        if len(labels) > 1:
            a, b = args[1:] or (0, 1)
            labels[a], labels[b] = labels[b], labels[a]
        return tuple(labels)

    def _reduce(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        labels = operands[0].labels
        if output.ndim == 0 or output.ndim >= len(labels):
            return self._elementwise(operands, output, args)
        chosen = args[1] if len(args) > 1 else 0
        dropped = {axis % len(labels) for axis in ([chosen] if isinstance(chosen, int) else chosen)}
        return tuple(label for axis, label in enumerate(labels) if axis not in dropped)

    def _shuffle(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        labels = self._elementwise(operands[:1], output, args)
        return tuple(map(axes.resized, labels, output.shape))

    def _concatenate(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        joined = (args[1] if len(args) > 1 else 0) % output.ndim
        operands = [x for x in operands if x.tensor.ndim == output.ndim]
        sizes = [x.tensor.shape[joined] for x in operands]
        if joined and sum(axes.is_plane(x.labels) for x in operands) > 1:
            return tuple(Mark.LOST if axis else None for axis in range(output.ndim))
        return tuple(
            axes.concatenated(labels, sizes) if axis == joined else self._combine(labels)
            for axis, labels in enumerate(zip(*(x.labels for x in operands), strict=True))
        )

    def _stack(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        labels = [self._combine(some) for some in zip(*(x.labels for x in operands), strict=True)]
        axis = (args[1] if len(args) > 1 else 0) % output.ndim
        labels.insert(axis, Mark.LOST if axis and axes.is_plane(labels) else None)
        return tuple(labels)

    def _regroup(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        self._regrouped.add(id(output))
        self.trace.shuffles.pop(id(operands[0].tensor), None)
        return operands[0].labels

    def _pixels(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        """torch keeps the pixels of a channel together, and TensorFlow the channels of a pixel."""
        before, after = args[0].shape[-3], output.shape[-3]
        if min(before, after) > 1 and before != after and id(args[0]) not in self._regrouped:
            ours, theirs, groups, side = (
                ("pixel_shuffle", "depth_to_space", before // after, "before")
                if before > after
                else ("pixel_unshuffle", "space_to_depth", before, "after")
            )
            self.trace.shuffles[id(output)] = (
                f"{ours} orders channels differently from TensorFlow's {theirs}. If it replaces "
                f"that op, put nn.ChannelShuffle({groups}) just {side} it."
            )
        return self._spatial(operands, output, args)

    def _product(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        *added, left, right = operands
        (row, left_inner), (right_inner, column) = left.labels[-2:], right.labels[-2:]
        if left.value.node is None and right.value.node is None and left.value != CONSTANT:
            return (*[None] * (output.ndim - 2), row, column)
        if right.value.weights:
            self._use("dense", [right_inner, column])
            self._meet(right_inner, left_inner)
            column = self._outputs_of(column, output.shape[-1])
        elif left.value.weights:
            self._use("dense", [left_inner, row])
            self._meet(left_inner, right_inner)
            row = self._outputs_of(row, output.shape[-2])
        for bias in added:
            if bias.labels:
                self._combine([column, bias.labels[-1]])
        return (*[None] * (output.ndim - 2), row, column)

    def _convolution(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        source, (first, second, *spatial) = operands[0], operands[1].labels
        self._as_map(source.labels)
        if not any(source.labels):  # an input, which may be flattened too
            labels = axes.feature_map(source.tensor.ndim)
            self._known[id(source.tensor)] = source._replace(labels=labels)
        name = self._use("transposed" if args[6] else "conv", [*spatial, second, first])
        if name:
            self.trace.windows.setdefault(name, convolution_window(args, output, source.padding))
            if self._unreachable_map:
                self.trace.unchecked.add(name)
        self._unreachable_map = False
        return axes.feature_map(output.ndim)

    def _spatial(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        labels = operands[0].labels
        if output.ndim < 3 or isinstance(labels[-1], Flat) or labels[-1] is Mark.CHANNEL:
            return self._elementwise(operands[:1], output, args)
        self._as_map(labels)
        return axes.feature_map(output.ndim)

    def _batch_norm(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        source, *weights = operands
        if output.ndim != source.tensor.ndim:
            return (None,) * output.ndim
        for weight in weights:
            self._meet(weight.labels[0], source.labels[1])
        return self._spatial(operands, output, args)

    def _look_up(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        self._use("embedding", operands[0].labels)
        if not output.is_floating_point():
            return (None,) * output.ndim
        columns = self._outputs_of(operands[0].labels[-1], output.shape[-1])
        return (*[None] * (output.ndim - 1), columns)

    def _recurrence(self, operands: list[_Known], output: Tensor, args: Sequence[Any]) -> Labels:
        source, *weights = operands
        for weight in weights:
            label = weight.labels[-1] if weight.tensor.ndim == 2 else None
            reads_input = ("weight_ih_l0", "weight_ih_l0_reverse", "kernel")
            if isinstance(label, WeightAxis) and label.name.rpartition(".")[2] in reads_input:
                self._meet(label, source.labels[-1])
        return (None,) * output.ndim


@cache
def _identify(func: Any) -> tuple[str, str]:
    name: str = func.overloadpacket.__name__
    if "batch_norm" in name:
        return name, "batch_norm"
    if "pool" in name or "upsample" in name:
        return name, "spatial"
    return name, "pad" if name == "constant_pad_nd" else _FAMILY_OF.get(name, "elementwise")
