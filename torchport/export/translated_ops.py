"""The functions that translated models call, where a trace would fail or give a slow graph."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from torchport import ops
from torchport.export.control_flow.markers import Spec, as_tensor, operator
from torchport.export.errors import no_operator
from torchport.export.scans import scan
from torchport.nn.cells import Step
from torchport.nn.replacing import Replacements

_NORMAL_DRAWS = 8  # all of them lie past two deviations once in 5e10 times


def _depth_to_space(x: Tensor, block: int, channels_first: bool = False) -> Tensor:
    if x.dtype != torch.float32:
        return ops.depth_to_space(x, block, channels_first)
    x = x if channels_first else x.permute(0, 3, 1, 2)
    batch, channels, height, width = x.shape
    spec = Spec(x.dtype, [batch, channels // block**2, height * block, width * block])
    (y,) = operator("DepthToSpace", [x], [spec], blocksize=block)
    return y if channels_first else y.permute(0, 2, 3, 1)


def _split(x: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
    if all(isinstance(size, int) for size in sizes):
        return ops.split(x, sizes, dim)
    parts, start, rest = [], 0, x.shape[dim] - sum(sizes) - 1
    for size in sizes:  # a trace cannot ask which of them is -1
        length = torch.sym_max(size, 0) - torch.sym_min(size, 0) * rest
        parts.append(x.index_select(dim, start + torch.arange(length)))
        start += length
    return tuple(parts)


def _mirror_pad(x: Tensor, paddings: Sequence[Sequence[int]], repeat_edge: bool = False) -> Tensor:
    for axis, (before, after) in enumerate(paddings):
        if not (type(before) is type(after) is int and before == after == 0):
            size, edge = x.shape[axis], int(repeat_edge)
            places = torch.arange(before + size + after) - before
            places = torch.where(places < 0, -places - edge, places)
            x = x.index_select(axis, places.minimum(-places + (2 * size - 2 + edge)))
    return x


def _band_part(x: Tensor, lower: int, upper: int) -> Tensor:
    diagonals = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    below, above = as_tensor(lower), as_tensor(upper)
    kept = ((below < 0) | (-diagonals <= below)) & ((above < 0) | (diagonals <= above))
    return kept & x if x.dtype == torch.bool else torch.where(kept, x, 0)


def _shift_bits(x: Tensor, count: Tensor, left: bool) -> Tensor:
    # ONNX shifts only unsigned integers.
    powers = torch.tensor([1 << bit for bit in range(63)] + [-(1 << 63)])
    count = count.long().clamp(0, 8 * x.element_size() - 1)
    if left:
        return (x.long() * ops.gather(powers, count)).to(x.dtype)
    # In two steps, because 2**63 is no int64.
    halved = x.long() // ops.gather(powers, count.clamp(max=1))
    return (halved // ops.gather(powers, (count - 1).clamp(min=0))).to(x.dtype)


def _truncated_normal(
    shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = None
) -> Tensor:
    draws = torch.randn(_NORMAL_DRAWS, *shape)
    noise = draws[0].clamp(-2, 2)
    for draw in draws[1:].unbind():
        noise = torch.where(draw.abs() <= 2, draw, noise)
    return noise.to(dtype)


def _non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: int, overlap: float, threshold: float = -math.inf
) -> Tensor:
    settings = [as_tensor(limit), as_tensor(overlap).float(), as_tensor(threshold).float()]
    inputs = [boxes[None], scores[None, None], *(x.reshape(1) for x in settings)]
    (chosen,) = operator("NonMaxSuppression", inputs, [Spec(torch.int64, [None, 3])])
    return chosen[:, 2].int()


def _gather_tree(steps: Tensor, parents: Tensor, lengths: Tensor, end: Tensor | int) -> Tensor:
    def back(beams: list[Tensor], features: list[Tensor], _: list[Tensor]) -> Step:
        tokens, origins, running = features
        followed = torch.where(running, origins.gather(1, beams[0]), beams[0])
        return tokens.gather(1, beams[0]), [followed]

    running = torch.arange(steps.shape[0])[:, None, None] < lengths[:, None]
    beams = torch.arange(steps.shape[2]).expand(steps.shape[1:])
    tokens, _ = scan(back, [beams], [x.flip(0) for x in (steps, parents.long(), running)], [])
    paths = torch.where(running, tokens.flip(0), end)
    return torch.where((paths == end).long().cumsum(0) > 0, end, paths)


def _lstm_steps(
    x: Tensor,
    count: int,
    memory: Tensor,
    hidden: Tensor,
    kernel: Tensor,
    bias: Tensor,
    peepholes: Sequence[Tensor] | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    def step(states: list[Tensor], features: list[Tensor], own: list[Tensor]) -> Step:
        given: list[Any] = [*features, *states, *own[:2], own[2:]]
        following = ops.lstm_step(*given, **options)
        return torch.stack(following), list(following)

    both, _ = scan(step, [memory, hidden], [x], [kernel, bias, *(peepholes or ())])
    running = torch.arange(x.shape[0]) < as_tensor(count)
    return torch.where(running[:, None, None, None], both, 0).unbind(1)


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise no_operator(name)


TRANSLATED_OPS: Replacements = {
    F.ctc_loss: partial(_refuse, "ctc_loss"),
    ops.depth_to_space: _depth_to_space,
    ops.gather_tree: _gather_tree,
    ops.lstm_steps: _lstm_steps,
    ops.non_max_suppression: _non_max_suppression,
    ops.shift_bits: _shift_bits,
    ops.band_part: _band_part,
    ops.mirror_pad: _mirror_pad,
    ops.split: _split,
    ops.truncated_normal: _truncated_normal,
}
