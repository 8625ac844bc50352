"""Norms, losses and recurrent kernels as functions."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchport.ops.indexing import sparse_to_dense


def batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    *,
    eps: float,
    dim: int = -1,
) -> Tensor:
    """Normalize each channel of `dim` by these statistics, or else by the batch's own."""
    y = x.movedim(dim, -1).to(scale.dtype)
    if mean is None or variance is None:
        axes = tuple(range(x.dim() - 1))
        mean, variance = y.mean(axes), y.var(axes, correction=0)
    else:
        mean, variance = mean.detach(), variance.detach()
    return ((y - mean) * (scale * (variance + eps).rsqrt()) + offset).movedim(-1, dim).to(x.dtype)


def batch_moments(x: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Each channel's mean and unbiased variance, as a fused batch norm reports them."""
    rows = x.detach().movedim(dim, -1).flatten(0, -2).float()
    count = rows.shape[0]
    return rows.mean(0), rows.var(0, correction=0) * (count / torch.sym_max(count - 1, 1))


def local_response_norm(x: Tensor, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    """Divide by `(bias + alpha * squares) ** beta`, with the squares of nearby channels summed."""
    squares, channels = F.pad(x.square(), (radius, radius)), x.shape[-1]
    total = sum(squares[..., start : start + channels] for start in range(2 * radius + 1))
    return torch.mul(x, (bias + alpha * total) ** -beta)


def softmax_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross-entropy, with the gradient `softmax(logits) - labels`.

    `F.cross_entropy` has that gradient only for a row of labels that sums to 1, and so trains
    otherwise on padding, on several labels at once, and on labels scaled by a reward.
    """
    loss = -(labels * logits.log_softmax(-1)).sum(-1)
    normalizer = logits.logsumexp(-1)
    return loss + (1 - labels.detach().sum(-1)) * (normalizer - normalizer.detach())


def ctc_loss(logits: Tensor, indices: Tensor, labels: Tensor, lengths: Tensor) -> Tensor:
    """The CTC loss of `[time, batch, classes]` against sparse labels. The last class is blank."""
    time, batch, classes = logits.shape
    targets = sparse_to_dense(indices, [batch, time], labels, labels.new_zeros(()))
    counts = indices[:, 0].bincount(minlength=batch)
    scores = logits.log_softmax(-1)
    return F.ctc_loss(scores, targets.long(), lengths.long(), counts, classes - 1, "none")


def lstm_step(
    x: Tensor,
    memory: Tensor,
    hidden: Tensor,
    kernel: Tensor,
    bias: Tensor,
    peepholes: tuple[Tensor, Tensor, Tensor] | None = None,
    forget_bias: float = 1.0,
    cell_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """One step of `LSTMBlockCell`: the new memory and output. Gradients pass through its clip."""
    i, g, f, o = torch.addmm(bias, torch.cat([x, hidden], 1), kernel).chunk(4, 1)
    if peepholes:
        i, f = i + peepholes[0] * memory, f + peepholes[1] * memory
    memory = (f + forget_bias).sigmoid() * memory + i.sigmoid() * g.tanh()
    if cell_clip is not None:
        memory = memory + (memory.clamp(-cell_clip, cell_clip) - memory).detach()
    if peepholes:
        o = o + peepholes[2] * memory
    return memory, o.sigmoid() * memory.tanh()


def lstm_steps(
    x: Tensor,
    count: int,
    memory: Tensor,
    hidden: Tensor,
    kernel: Tensor,
    bias: Tensor,
    peepholes: tuple[Tensor, Tensor, Tensor] | None = None,
    forget_bias: float = 1.0,
    cell_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The memories and outputs of `count` steps along `[time, batch, features]`, then zeros."""
    states, steps = (memory, hidden), []
    for features in x[:count]:
        states = lstm_step(features, *states, kernel, bias, peepholes, forget_bias, cell_clip)
        steps.append(torch.stack(states))
    steps += [x.new_zeros(2, *memory.shape)] * (len(x) - count)
    memories, outputs = torch.stack(steps, 1)
    return memories, outputs


def gru_step(
    x: Tensor, hidden: Tensor, gate_kernel: Tensor, kernel: Tensor, gate_bias: Tensor, bias: Tensor
) -> Tensor:
    """One step of `GRUBlockCell`."""
    gates = torch.addmm(gate_bias, torch.cat([x, hidden], 1), gate_kernel)
    reset, keep = gates.sigmoid().chunk(2, 1)
    candidate = torch.addmm(bias, torch.cat([x, reset * hidden], 1), kernel).tanh()
    return keep * hidden + (1 - keep) * candidate
