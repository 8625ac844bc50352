"""Tables of vectors, and combining the vectors of each example's ids."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchport.feature_column.base import Ids
from torchport.nn.initializers import Initializer, initialize
from torchport_compat.checkpoint import open_checkpoint
from torchport_compat.errors import CheckpointError, suggest
from torchport_compat.files import StrPath
from torchport_compat.torch_utils.clipping import clip

COMBINERS = ("sum", "mean", "sqrtn")

_MOST_PADDED = 16  # wider ids are looked up without their padding


@dataclass(frozen=True)
class TableSpec:
    """What a table is made from. Columns share a table by having the same name for it."""

    name: str
    rows: int
    dimension: int
    initializer: Initializer | None = None
    trainable: bool = True
    checkpoint: tuple[StrPath, str] | None = None
    is_shared: bool = False

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Table(nn.Embedding):
    """`nn.Embedding` with a column's first values. Its gradients are dense on XLA."""

    def __init__(self, spec: TableSpec, *, sparse: bool) -> None:
        self.spec = spec
        super().__init__(spec.rows, spec.dimension, sparse=sparse, _freeze=not spec.trainable)

    def reset_parameters(self) -> None:
        if self.spec.checkpoint is not None:
            self._load(*self.spec.checkpoint)
        elif self.spec.initializer is not None:
            initialize(self.weight, self.spec.initializer)
        else:
            std = 1 / math.sqrt(self.embedding_dim)
            nn.init.trunc_normal_(self.weight, std=std, a=-2 * std, b=2 * std)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, sparse=self.sparse and not _is_static(input))

    def combine(self, ids: Ids, combiner: str, max_norm: float | None = None) -> Tensor:
        """`tf.nn.safe_embedding_lookup_sparse`: one vector for each example, zero if it has no id.

        Optimizers with sparse rules update every row that was looked up, even with no gradient.
        So this looks up the rows that TensorFlow does: row 0 for an empty example, and no other.
        """
        rows = ids.ids.to(self.weight.device)
        if ids.weights is None and _has_one_id_each(rows):
            return self._vectors(rows.squeeze(1), max_norm)
        present = rows >= 0
        weights = present.to(self.weight.dtype)
        if ids.weights is not None:
            weights = weights * ids.weights.to(self.weight)
            if combiner != "sum":
                present, weights = weights > 0, weights.clamp(min=0)
        own = torch.where(present, rows, 0)
        if _is_static(rows) or rows.shape[1] <= _MOST_PADDED:
            own = torch.where(present, own, own.amax(1, keepdim=True))
            totals = (self._vectors(own, max_norm) * weights.unsqueeze(-1)).sum(1)
        else:
            is_used = present.clone()
            is_used[:, 0] |= ~present.any(1)
            vectors = self._vectors(own[is_used], max_norm) * weights[is_used].unsqueeze(-1)
            totals = vectors.new_zeros(len(rows), self.embedding_dim)
            totals = totals.index_add(0, is_used.nonzero()[:, 0], vectors)
        if combiner == "sum":
            return totals
        divisors = (weights if combiner == "mean" else weights.square()).sum(1, keepdim=True)
        divisors = torch.where(divisors == 0, 1, divisors)
        return totals / (divisors if combiner == "mean" else divisors.sqrt())

    def _vectors(self, rows: Tensor, max_norm: float | None) -> Tensor:
        vectors: Tensor = self(rows)
        if max_norm is None:
            return vectors
        # Unlike nn.Embedding's max_norm, TensorFlow's leaves the table as it is.
        norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
        return vectors * max_norm / clip(norms, min=max_norm)

    def _load(self, path: StrPath, name: str) -> None:
        with open_checkpoint(path) as checkpoint, torch.no_grad():
            if name not in checkpoint or checkpoint.info(name).shape != self.weight.shape:
                raise CheckpointError(
                    f"{path} has no {name!r} of the shape {list(self.weight.shape)}."
                    f"{suggest(name, set(checkpoint) - {name})} `torchport inspect` lists it."
                )
            self.weight.copy_(torch.tensor(checkpoint[name]))


def _has_one_id_each(rows: Tensor) -> bool:
    """The usual case, which needs no combining. Only a CPU can tell without waiting."""
    if not rows.is_cpu or _is_static(rows):
        return False
    return rows.shape[1] == 1 and bool(rows.numpy().min(initial=0) >= 0)


def _is_static(tensor: Tensor) -> bool:
    """Whether shapes must not depend on values, which rules out sparse gradients too."""
    return torch.compiler.is_exporting() or tensor.device.type == "xla"
