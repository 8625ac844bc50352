"""Norms, losses and recurrent kernels as functions."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchport.nn.replacing import replaceable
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
    """Batch normalization that updates no moving statistics.

    Args:
        x: The input.
        scale, offset: Gamma and beta, with one value for each channel.
        mean, variance: The statistics to normalize with. By default, the batch's own.
        eps: Added to the variance.
        dim: The channel axis.

    Returns:
        A tensor with the shape and dtype of `x`.

    Example:
        >>> batch_norm(torch.tensor([1.0, 3.0])[:, None], torch.ones(1), torch.zeros(1), eps=0).T
        tensor([[-1.,  1.]])
    """
    y = x.movedim(dim, -1).to(scale.dtype)
    if mean is None or variance is None:
        axes = tuple(range(x.dim() - 1))
        mean, variance = y.mean(axes), y.var(axes, correction=0)
    else:
        mean, variance = mean.detach(), variance.detach()
    return ((y - mean) * (scale * (variance + eps).rsqrt()) + offset).movedim(-1, dim).to(x.dtype)


def batch_moments(x: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    """The batch statistics that TensorFlow's fused batch norm reports.

    Args:
        x: The input.
        dim: The channel axis.

    Returns:
        Each channel's mean and unbiased variance, without gradients.

    Example:
        >>> batch_moments(torch.tensor([[1.0], [3.0]]))
        (tensor([2.]), tensor([2.]))
    """
    rows = x.detach().movedim(dim, -1).flatten(0, -2).float()
    count = rows.shape[0]
    return rows.mean(0), rows.var(0, correction=0) * (count / torch.sym_max(count - 1, 1))


def local_response_norm(x: Tensor, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    """Local response normalization over the last axis, as `tf.nn.lrn` computes it.

    Args:
        x: The input.
        radius: How many channels on each side go into `squares`, the sum of squared inputs.
        bias, alpha, beta: The constants in the formula below.

    Returns:
        `x / (bias + alpha * squares) ** beta`.

    Example:
        >>> local_response_norm(torch.tensor([3.0, 4.0]), 1, bias=0, alpha=1, beta=0.5)
        tensor([0.6000, 0.8000])
    """
    squares, channels = F.pad(x.square(), (radius, radius)), x.shape[-1]
    total = sum(squares[..., start : start + channels] for start in range(2 * radius + 1))
    return torch.mul(x, (bias + alpha * total) ** -beta)


def softmax_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Softmax cross-entropy with TensorFlow's gradient, `softmax(logits) - labels`.

    `F.cross_entropy` has that gradient only if a row of labels sums to 1. It would train
    differently on padding, on several labels at once, and on labels scaled by a reward.

    Args:
        logits: Scores, with the classes on the last axis.
        labels: One-hot or soft labels of the same shape.

    Returns:
        The loss of each row.

    Example:
        >>> softmax_cross_entropy(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))  # log(2)
        tensor([0.6931])
    """
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    normalizer = shifted.exp().sum(-1, keepdim=True).log()
    loss = (labels * (normalizer.detach() - shifted)).sum(-1)
    return loss + (normalizer - normalizer.detach()).squeeze(-1)


@replaceable
def ctc_loss(logits: Tensor, indices: Tensor, labels: Tensor, lengths: Tensor) -> Tensor:
    """The CTC loss for sparse labels, as `tf.nn.ctc_loss` computes it.

    Args:
        logits: `[time, batch, classes]`. The last class is the blank.
        indices: The `(example, position)` of each label.
        labels: The labels' classes. The blank, or any higher number, pads the end of a row.
        lengths: The number of steps in each sequence.

    Returns:
        The loss of each example.

    Example:
        >>> indices, labels = torch.tensor([[0, 0]]), torch.tensor([0])
        >>> ctc_loss(torch.zeros(1, 1, 2), indices, labels, torch.tensor([1]))  # log(2)
        tensor([0.6931])
    """
    time, batch, classes = logits.shape
    is_label = labels < classes - 1
    indices, labels = indices[is_label], labels[is_label]
    counts = indices[:, 0].bincount(minlength=batch)
    # torch would read outside the logits.
    if ((labels < 0) | (indices[:, 1] >= counts[indices[:, 0]])).any():
        raise ValueError(
            f"CTC labels must be from 0 to {classes - 2}. Higher ones may only pad a row's end."
        )
    targets = sparse_to_dense(indices, [batch, time], labels, labels.new_zeros(()))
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
    """One step of TensorFlow's `LSTMBlockCell`.

    Args:
        x: `[batch, features]`.
        memory, hidden: The cell state and the last output, each `[batch, units]`.
        kernel, bias: The weights, with the gates in the order i, g, f, o.
        peepholes: The peephole weights of the input, forget and output gates.
        forget_bias: A constant that is added to the forget gate.
        cell_clip: The largest magnitude of the cell state. Gradients pass through the clipping.

    Returns:
        The new cell state and the new output.

    Example:
        >>> x, state = torch.ones(1, 3), torch.zeros(1, 2)
        >>> [part.shape for part in lstm_step(x, state, state, torch.ones(5, 8), torch.zeros(8))]
        [torch.Size([1, 2]), torch.Size([1, 2])]
    """
    i, g, f, o = torch.addmm(bias, torch.cat([x, hidden], 1), kernel).chunk(4, 1)
    if peepholes:
        i, f = i + peepholes[0] * memory, f + peepholes[1] * memory
    memory = (f + forget_bias).sigmoid() * memory + i.sigmoid() * g.tanh()
    if cell_clip is not None:
        memory = memory + (memory.clamp(-cell_clip, cell_clip) - memory).detach()
    if peepholes:
        o = o + peepholes[2] * memory
    return memory, o.sigmoid() * memory.tanh()


@replaceable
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
    """Run `lstm_step` over a sequence, as TensorFlow's `BlockLSTM` does.

    It takes the arguments of `lstm_step`, except for these.

    Args:
        x: `[time, batch, features]`.
        count: The number of steps to run.

    Returns:
        The cell states and the outputs of all steps. They are zero after the first `count`.

    Example:
        >>> x, state = torch.ones(4, 1, 3), torch.zeros(1, 2)
        >>> lstm_steps(x, 3, state, state, torch.ones(5, 8), torch.zeros(8))[1][3]
        tensor([[0., 0.]])
    """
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
    """One step of TensorFlow's `GRUBlockCell`.

    Args:
        x: `[batch, features]`.
        hidden: The state, `[batch, units]`.
        gate_kernel, gate_bias: The weights of the reset and update gates.
        kernel, bias: The weights of the candidate state.

    Returns:
        The new state.

    Example:
        >>> x = hidden = torch.ones(1, 1)
        >>> gru_step(x, hidden, *(torch.zeros(shape) for shape in [(2, 2), (2, 1), 2, 1]))
        tensor([[0.5000]])
    """
    gates = torch.addmm(gate_bias, torch.cat([x, hidden], 1), gate_kernel)
    reset, keep = gates.sigmoid().chunk(2, 1)
    candidate = torch.addmm(bias, torch.cat([x, reset * hidden], 1), kernel).tanh()
    return keep * hidden + (1 - keep) * candidate
