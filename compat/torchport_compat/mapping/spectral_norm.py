"""The vectors of a spectral norm, which must belong to the kernel that is loaded."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchport_compat.mapping.layers import Layer, squeeze
from torchport_compat.mapping.names import tokens

# The ends of the names of the kernel, u and v, in torch's new form and in its old one.
_ENDINGS = (("weight.original", "weight.0._u", "weight.0._v"), ("_orig", "_u", "_v"))
_ITERATIONS = 200


def vectors_of(kernel: str, tensors: Collection[str]) -> tuple[str, str] | None:
    """The names of `u` and `v`, if a spectral norm scales this kernel."""
    for ending, left, right in _ENDINGS:
        stem = kernel.removesuffix(ending)
        if stem != kernel and stem + left in tensors and stem + right in tensors:
            return stem + left, stem + right
    return None


def pair_vectors(
    pairs: Sequence[tuple[Layer, Layer]], unpaired: Sequence[Layer], buffers: Sequence[Layer]
) -> Iterator[tuple[Layer, Layer]]:
    """Each `u` of TensorFlow's with the module's. It lies in its kernel's scope."""
    by_name = {buffer.name: buffer for buffer in buffers}
    for source, target in pairs:
        if vectors := vectors_of(target.ports[0].name, by_name):
            buffer = by_name[vectors[0]]
            found = [
                layer
                for layer in unpaired
                if layer.path[: len(source.path)] == source.path
                and "u" in tokens(layer.path[-1])
                and squeeze(layer.ports[0].shape) == squeeze(buffer.ports[0].shape)
            ]
            if len(found) == 1:
                yield found[0], buffer


def fit_vectors(values: dict[str, Tensor], tensors: Mapping[str, Tensor]) -> list[str]:
    """Add each spectral norm's vectors to `values`. Return the kernels that had no stored `u`.

    TensorFlow keeps only `u`, and makes one step of the power iteration on each run. torch keeps
    both, and makes none in evaluation, so that step is made here.
    """
    unstored = []
    for name in list(values):
        if (vectors := vectors_of(name, tensors)) is None or vectors[1] in values:
            continue
        left, right = vectors
        kernel, rows = values[name].float(), len(tensors[left])
        matrix = (kernel if len(kernel) == rows else kernel.transpose(0, 1)).reshape(rows, -1)
        unstored += [] if left in values else [name]
        u = values.get(left, tensors[left]).to("cpu", torch.float32)
        for _ in range(1 if left in values else _ITERATIONS):
            values[right] = normalize(matrix.T @ u, dim=0)
            u = normalize(matrix @ values[right], dim=0)
        values[left] = u
    return unstored
