"""Decoding sequences, and the features of sound."""

import math

import torch
from torch import Tensor

from torchport.nn.replacing import replaceable

_SMALLEST_ENERGY = 1e-12


def ctc_greedy_decode(
    logits: Tensor, lengths: Tensor, merge_repeated: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Decode CTC outputs by taking the best class at each step, and dropping the blanks.

    Args:
        logits: `[time, batch, classes]`. The last class is the blank.
        lengths: The number of steps in each sequence.
        merge_repeated: Whether a label that repeats in consecutive steps is kept only once.

    Returns:
        The labels as a sparse tensor: `[n, 2]` indices, values and dense shape. The fourth item is
        the negative sum of the chosen logits, of shape `[batch, 1]`.

    Example:
        >>> ctc_greedy_decode(torch.eye(3)[[1, 1, 2, 0], None], torch.tensor([4]))[1]
        tensor([1, 0])
    """
    best, labels = logits.detach().transpose(0, 1).max(-1)
    running = torch.arange(logits.shape[0], device=logits.device) < lengths[:, None]
    kept = running & (labels != logits.shape[2] - 1)
    if merge_repeated:
        kept = kept & (labels != torch.cat([torch.full_like(labels[:, :1], -1), labels[:, :-1]], 1))
    return *sparse_rows(labels, kept), -torch.where(running, best, 0).sum(1, keepdim=True)


def sparse_rows(labels: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The indices, values and dense shape of each row's `kept` labels, with the gaps closed."""
    indices = torch.stack([kept.nonzero()[:, 0], kept.cumsum(1)[kept] - 1], 1)
    shape = torch.stack([labels.new_full((), labels.shape[0]), kept.sum(1).max()])
    return indices, labels[kept], shape


@replaceable
def gather_tree(steps: Tensor, parents: Tensor, lengths: Tensor, end: Tensor | int) -> Tensor:
    """Reconstruct the full sequences of a beam search, by following each beam's parents.

    Args:
        steps: The token that each beam chose, as `[time, batch, beams]`.
        parents: The beam that each of those tokens extended.
        lengths: The number of steps for each example.
        end: The end token, which also fills the rest of a finished sequence.

    Returns:
        The sequences, as `[time, batch, beams]`.

    Example:
        >>> steps, parents = torch.tensor([[[1, 2]], [[3, 4]]]), torch.tensor([[[0, 0]], [[1, 1]]])
        >>> gather_tree(steps, parents, torch.tensor([2]), end=0)[:, 0].T.tolist()
        [[2, 3], [2, 4]]
    """
    beams = torch.arange(steps.shape[2], device=steps.device).expand(steps.shape[1:])
    tokens = []
    for time in reversed(range(steps.shape[0])):
        running = time < lengths[:, None]
        tokens.append(torch.where(running, steps[time].gather(1, beams), end))
        beams = torch.where(running, parents[time].gather(1, beams), beams)
    paths = torch.stack(tokens[::-1])
    return torch.where((paths == end).cumsum(0) > 0, end, paths)


def spectrogram(audio: Tensor, window: int, stride: int, squared: bool = False) -> Tensor:
    """The magnitude spectrogram of TensorFlow's `AudioSpectrogram`, with a periodic Hann window.

    Args:
        audio: `[samples, channels]`.
        window: The number of samples in a frame.
        stride: The number of samples between the starts of frames.
        squared: Whether to return squared magnitudes.

    Returns:
        `[channels, frames, bins]`.

    Example:
        >>> spectrogram(torch.ones(32, 1), 16, 8).shape
        torch.Size([1, 3, 9])
    """
    size, signal = 1 << (window - 1).bit_length(), audio.detach().T.double()
    if signal.shape[1] < window:
        return audio.new_zeros(signal.shape[0], 0, size // 2 + 1)
    taper = torch.hann_window(window, dtype=signal.dtype, device=audio.device)
    magnitudes: Tensor = torch.fft.rfft(signal.unfold(1, window, stride) * taper, size).abs()
    return (magnitudes**2 if squared else magnitudes).float()


def mfcc(
    power: Tensor,
    sample_rate: int,
    coefficients: int = 13,
    filters: int = 40,
    band: tuple[float, float] = (20, 4000),
) -> Tensor:
    """Mel-frequency cepstral coefficients, as TensorFlow's `Mfcc` op computes them.

    Args:
        power: The result of `spectrogram` with `squared=True`.
        sample_rate: The audio's samples per second.
        coefficients: How many coefficients to return for each frame.
        filters: The number of mel filters.
        band: The lowest and the highest frequency, in hertz.

    Returns:
        `[channels, frames, coefficients]`.

    Example:
        >>> mfcc(torch.ones(1, 5, 257), 16000).shape
        torch.Size([1, 5, 13])
    """

    def count(size: int) -> Tensor:
        return torch.arange(size, dtype=torch.float64, device=power.device)

    bins, hertz = count(power.shape[-1]), 0.5 * sample_rate / (power.shape[-1] - 1)
    low, high = (math.log1p(edge / 700) for edge in band)
    places = ((bins * hertz / 700).log1p() - low) / (high - low) * (filters + 1)
    inside = (bins > 0.5 + band[0] / hertz) & (bins <= band[1] / hertz)
    triangles = (1 - (places[:, None] - count(filters) - 1).abs()).clamp(min=0) * inside[:, None]
    energies = (power.detach().double().sqrt() @ triangles).clamp(min=_SMALLEST_ENERGY)
    cosines = (math.pi / filters * (count(filters)[:, None] + 0.5) * count(coefficients)).cos()
    return (math.sqrt(2 / filters) * energies.log() @ cosines).float()
