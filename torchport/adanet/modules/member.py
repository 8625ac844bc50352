"""A subnetwork's module, with its place in the search."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from torchport.data.batches import copy_arrays, detach_arrays
from torchport.heads import Logits
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.trees import map_arrays


class Subnetwork(NamedTuple):
    """What a subnetwork's `forward` returns for one batch.

    Attributes:
        last_layer: The input of the logits layer. Matrix mixture weights multiply it.
        logits: The head's input, `[batch, ..., logits_dimension]`, or one for each head by name.
        complexity: The `r` in the penalty `(lambda * r + beta) * |w|`.
        shared: Anything that generators or later subnetworks should see.

    Example:
        >>> hidden = torch.ones(5, 8)
        >>> Subnetwork(hidden, nn.Linear(8, 3)(hidden), complexity=1.0).logits.shape
        torch.Size([5, 3])
    """

    last_layer: Logits
    logits: Logits
    complexity: float | Tensor = 0.0
    shared: Any = None


def scoped_name(iteration_number: int, name: str) -> str:
    """Return a name such as `t0_linear`, which is fit to name a module and a folder."""
    return re.sub(r"[^\w-]", "_", f"t{iteration_number}_{name}")


class Member(nn.Module):
    """One subnetwork of an ensemble. The search creates these.

    Args:
        previous: The previous ensemble's members, whose outputs `module` may read.

    Attributes:
        name: Its builder's name.
        iteration_number: The iteration that trained it.
        module: What the builder made.
        example: Its output for the features that the builder saw, for shapes and widths.

    Example:
        >>> class Identity(nn.Module):
        ...     def forward(self, features):
        ...         return Subnetwork(features, features, complexity=2.0)
        >>> Member("identity", 0, Identity(), []).probe(torch.ones(1, 2)).complexity
        2.0
    """

    example: Subnetwork

    def __init__(
        self, name: str, iteration_number: int, module: nn.Module, previous: Sequence["Member"]
    ) -> None:
        super().__init__()
        self.name = name
        self.iteration_number = iteration_number
        self.key = scoped_name(iteration_number, name)
        self.module = module
        self.frozen = False
        self.takes_previous = "previous_subnetworks" in inspect.signature(module.forward).parameters
        self.reads = tuple(previous) if self.takes_previous else ()

    @property
    def shared(self) -> Any:
        return self.example.shared

    @property
    def complexity(self) -> float:
        return float(self.example.complexity)

    def forward(self, features: Any, outputs: Mapping[str, Subnetwork]) -> Subnetwork:
        """Run the module. `outputs` holds, by key, the outputs of the members that it reads."""
        features = copy_arrays(features)  # or a layer that works in place spoils the rest
        extra = {}
        if self.takes_previous:
            extra["previous_subnetworks"] = [outputs[member.key] for member in self.reads]
        if self.frozen and self.training:
            # In training mode, batch norm would change a frozen member's statistics.
            buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
            output = torch.func.functional_call(self.module, buffers, (features,), extra)
        else:
            output = self.module(features, **extra)
        return cast(Subnetwork, output)

    def probe(self, features: Any) -> Self:
        """Run once in evaluation mode, to make any lazy layers and to fill in `example`."""
        self.eval()
        with torch.no_grad():
            output = self(features, {member.key: member.example for member in self.reads})
        if not isinstance(output, Subnetwork):
            raise ConfigError(
                f"The subnetwork {self.name!r} returned {type(output).__name__}. Its forward must "
                "return adanet.Subnetwork(last_layer, logits, complexity)."
            )
        if torch.as_tensor(output.complexity).ndim:
            raise ConfigError(f"The complexity of {self.name!r} must be a single number.")
        self.example = output
        return self

    def freeze(self, features: Any) -> None:
        self.frozen = True
        if (weight := next(self.parameters(), None)) is not None:  # training may have cast it
            features = map_arrays(partial(_cast_like, weight), features)
        self.probe(features)


def with_dependencies(members: Iterable[Member]) -> dict[str, Member]:
    """Return `members` and all that they read, by key, in an order in which they can run."""
    found: dict[str, Member] = {}

    def add(member: Member) -> None:
        if member.key not in found:
            for earlier in member.reads:
                add(earlier)
            found[member.key] = member

    for member in members:
        add(member)
    return found


def run_members(
    members: Iterable[Member], features: Any, earlier: Mapping[str, Subnetwork] | None = None
) -> dict[str, Subnetwork]:
    """Run each member once, in the order given, and return their outputs with the `earlier`."""
    outputs = dict(earlier or {})
    for member in members:
        outputs[member.key] = member(features, outputs)
    return outputs


def detached(subnetwork: Subnetwork) -> Subnetwork:
    """Cut the gradient, so that what trains a mixture does not reach its subnetworks."""
    last_layer, logits, complexity = detach_arrays(subnetwork[:3])
    return Subnetwork(last_layer, logits, complexity, subnetwork.shared)


def _cast_like(weight: Tensor, array: Any) -> Any:
    return array.to(weight) if isinstance(array, Tensor) and array.is_floating_point() else array
