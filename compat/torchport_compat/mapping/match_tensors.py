"""Joining two paired layers tensor by tensor, with the steps that lead from one to the other."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torchport_compat.mapping.axes import Flat
from torchport_compat.mapping.forward_graph import ForwardGraph
from torchport_compat.mapping.layers import Layer, LayerKind, Port, squeeze
from torchport_compat.mapping.observer import Trace
from torchport_compat.mapping.pairing import Basis
from torchport_compat.mapping.plan import Match, Mismatch
from torchport_compat.mapping.recurrent import TF1_FORGET_BIAS, fused_cell, into_torch_gru, refusal
from torchport_compat.mapping.transforms import Shape, Step, Steps, permute, reshape

_CONVOLUTIONS = {
    "conv": "an ordinary convolution",
    "depthwise": "a depthwise convolution",
    "transposed": "a transposed convolution",
}


class TensorMatcher:
    """Turns pairs of layers into matches.

    Attributes:
        assumed_forget_bias: The LSTM cells for which nothing gave the forget bias.
        unknown_layout: Bare square parameters that were taken to be laid out as stored.
    """

    def __init__(
        self,
        variables: Mapping[str, Shape],
        parameters: Mapping[str, Shape],
        trace: Trace,
        graph: ForwardGraph | None,
        forget_bias: float | None,
    ) -> None:
        self.variables, self.parameters = variables, parameters
        self._trace, self._graph, self._forget_bias = trace, graph, forget_bias
        self.assumed_forget_bias: set[str] = set()
        self.unknown_layout: set[str] = set()

    def bind(self, source: Layer, target: Layer, basis: Basis) -> Iterator[Match | Mismatch]:
        """A match or a mismatch for each role that both layers have."""
        if target.cell and source.kind is LayerKind.KERNEL:
            state = target.port("recurrent") or target.ports[0]
            source = fused_cell(source, target.cell.gates, state.shape[0]) or source
        elif source.cell and target.kind is LayerKind.KERNEL:
            source = self._as_stored(source)
        reason = _refusal(source, target)
        is_lone = LayerKind.TENSOR in (source.kind, target.kind)
        for offer in source.ports:
            want = target.ports[0] if is_lone else target.port(offer.role)
            adds = want is None and offer.role == "recurrent_bias"
            want = target.port("bias") if adds else want
            if want is None:
                continue
            steps = None if reason else self._steps(source, offer, target, want)
            if steps is None:
                yield Mismatch(offer.name, want.name, reason or self._shapes(offer, want))
            elif offer.region and want.region:
                yield Mismatch(offer.name, want.name, "a CuDNN GRU loads only into torch's own")
            else:
                shape, region = self.variables[offer.name], offer.region or want.region
                if offer.region and any("reorder" in step for step in want.steps):
                    steps, region = into_torch_gru(offer)
                yield Match(offer.name, want.name, shape, steps, basis, region, adds)

    def _as_stored(self, cell: Layer) -> Layer:
        """A fused cell's variables, for a module that does the cell's arithmetic itself."""
        roles = {port.name: port.role for port in reversed(cell.ports)}
        if "recurrent" in roles.values() or any(port.region for port in cell.ports):
            return cell
        ports = [Port(name, role, self.variables[name]) for name, role in reversed(roles.items())]
        return replace(cell, kind=LayerKind.KERNEL, ports=ports, cell=None)

    def _steps(self, source: Layer, offer: Port, target: Layer, want: Port) -> Steps | None:
        if target.free_layout and want.role == "kernel":
            return self._guess_steps(offer, want)
        if self._spans_map(source, offer, want):
            steps = offer.steps + reshape(offer.shape, want.shape) + want.steps
            return steps + tuple(self._flatten_steps(want.name, channels_first=False))
        if not _fits(
            offer.shape, want.shape, is_kernel=bool(target.form) and want.role == "kernel"
        ):
            return None
        steps = offer.steps
        if offer.role == "bias" and source.cell and target.cell and source.cell.gates == 4:
            steps += self._forget_gate(source, offer, target)
        steps += reshape(offer.shape, want.shape) + want.steps
        return steps + tuple(self._flatten_steps(want.name, source.channels_first))

    def _spans_map(self, source: Layer, offer: Port, want: Port) -> bool:
        """Whether a dense layer stands for a convolution as large as its input, like VGG's fc6."""
        if len(offer.shape) < 3 or source.form not in (None, "conv"):
            return False
        *window, channels, outputs = offer.shape
        layouts = [
            label.runs[0].root.layout
            for label in self._trace.meets.get(want.name, {}).values()
            if isinstance(label, Flat) and len(label.runs) == 1
        ]
        size = math.prod(window)
        is_map = (1, channels, size) in layouts or (size, channels, 1) in layouts
        return is_map and want.shape == (size * channels, outputs)

    def _guess_steps(self, offer: Port, want: Port) -> Steps | None:
        """For a bare parameter that was not seen in use: as stored if that fits, else torch's."""
        stored, rank = self.variables[offer.name], len(offer.shape)
        axes = [rank - 1, rank - 2, *range(rank - 2)]
        as_in_torch = tuple(offer.shape[axis] for axis in axes)
        if squeeze(stored) == squeeze(want.shape):
            if as_in_torch == stored and len(squeeze(stored)) > 1:
                self.unknown_layout.add(want.name)
            return reshape(stored, want.shape)
        if squeeze(as_in_torch) == squeeze(want.shape):
            return offer.steps + permute(axes) + reshape(as_in_torch, want.shape)
        return None

    def _forget_gate(self, source: Layer, bias: Port, target: Layer) -> Steps:
        """Fold into the bias what TensorFlow adds to the forget gate and the module does not."""
        assert source.cell
        assert target.cell
        ours, theirs = target.cell.forget_bias or 0.0, source.cell.forget_bias
        if theirs is None:
            theirs = self._forget_bias
        if theirs is None and self._graph:
            theirs = self._graph.forget_bias(bias.name)
        if theirs is None and "cudnn_compatible" in source.name:
            theirs = 0.0
        if theirs is None:
            theirs = ours or TF1_FORGET_BIAS
            if not ours:
                self.assumed_forget_bias.add(source.name)
        units = bias.shape[-1] // 4
        return () if theirs == ours else ({"add": [units, 2 * units, theirs - ours]},)

    def _flatten_steps(self, parameter: str, channels_first: bool) -> Iterator[Step]:
        """Reorder each axis that meets a feature map which the two sides flatten differently."""
        for axis, label in self._trace.meets.get(parameter, {}).items():
            length, start = self.parameters[parameter][axis], 0
            runs = label.runs if isinstance(label, Flat) else ()
            for run in runs if sum(run.size for run in runs) == length else ():
                outer, channels, inner = run.root.layout or (1, 1, 1)
                if channels_first:  # then it is the module's channels-last order that needs steps
                    outer, channels, inner = (1, outer, channels) if inner == 1 else (1, 1, 1)
                if channels > 1 and inner > 1:
                    is_plain = run.size == length and outer == 1
                    rest = [] if is_plain else [start, start + run.size, outer]
                    yield {"channels_first": [axis, channels, *rest]}
                start += run.size

    def _shapes(self, offer: Port, want: Port) -> str:
        stored, ours = self.variables[offer.name], self.parameters[want.name]
        needed = f", which takes {list(want.shape)}" if want.shape != ours else ""
        return (
            f"the shapes differ: the variable is {list(stored)}, and the parameter is "
            f"{list(ours)}{needed}"
        )


def _fits(offered: Shape, wanted: Shape, *, is_kernel: bool) -> bool:
    """Axes of size 1 may come and go, as with a 1-D kernel stored in 4-D, but may not move."""
    if is_kernel and len(offered) == len(wanted):
        return offered == wanted
    return squeeze(offered) == squeeze(wanted)


def _refusal(source: Layer, target: Layer) -> str | None:
    if source.cell and target.cell:
        return refusal(source.cell, target.cell)
    if bool(source.cell) != bool(target.cell):
        return "only one of them is a recurrent cell"
    forms = {source.form, target.form}
    has_one_input = "transposed" not in forms and source.ports[0].shape[-2:-1] == (1,)
    if len(forms) == 2 and forms <= _CONVOLUTIONS.keys() and not has_one_input:
        theirs, ours = _CONVOLUTIONS[str(source.form)], _CONVOLUTIONS[str(target.form)]
        return f"the variable is the kernel of {theirs}, and the parameter that of {ours}"
    return None
