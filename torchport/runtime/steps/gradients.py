"""One step's gradients: taken per loss, summed over batches and averaged over ranks."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.optim import Optimizer

# For each optimizer's name, the gradient of each parameter that its loss reached.
Gradients = dict[str, dict[Tensor, Tensor]]


def trainable(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def graph_of(loss: Tensor) -> set[Node]:
    """The nodes behind a loss. Walking them leaves the graph fit for a backward pass."""
    waiting = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return seen


def leaves_of(nodes: set[Node]) -> set[Tensor]:
    return {node.variable for node in nodes if hasattr(node, "variable")}


def take_gradients(
    losses: Mapping[str, Tensor],
    parameters: Mapping[str, list[Tensor]],
    *,
    restrict: bool,
    backward: Callable[..., None],
) -> Gradients:
    """Differentiate each loss by its own optimizer's parameters, and leave no `.grad` behind.

    Args:
        losses: The loss of each optimizer. Those that share a tensor share a backward pass.
        parameters: The trainable parameters of each optimizer.
        restrict: Whether the graph may reach other parameters, which must be left alone.
        backward: `torch.autograd.backward`, with whatever the run does around it.
    """
    sharing: dict[Tensor, list[str]] = {}
    for name, loss in losses.items():
        sharing.setdefault(loss, []).append(name)
    gradients: Gradients = {}
    for remaining, (loss, names) in zip(range(len(sharing))[::-1], sharing.items(), strict=True):
        wanted = [p for name in names for p in parameters[name]]
        if wanted:
            backward(loss, retain_graph=remaining > 0, inputs=wanted if restrict else None)
        for name in names:
            gradients[name] = {p: p.grad for p in parameters[name] if p.grad is not None}
        if len(names) > 1 and len(set(wanted)) < len(wanted):  # clipping works in place
            gradients |= {n: {p: g.clone() for p, g in gradients[n].items()} for n in names}
        for parameter in wanted:
            parameter.grad = None
    return gradients


class StepSum:
    """Sums over the batches of a step, each with a weight.

    With the examples as weights, dividing by them all gives the gradient of the joined batch's
    mean loss, also when the last batch is short or a rank has none.
    """

    def __init__(self, *, divides: bool = True) -> None:
        self.gradients: Gradients = {}
        self.losses: dict[str, Tensor] = {}
        self.weight = 0
        self._divides = divides

    def add(self, gradients: Gradients, losses: Mapping[str, Tensor], weight: int) -> None:
        self.weight += weight
        for name, loss in losses.items():
            self.losses[name] = loss.detach().float() * weight + self.losses.get(name, 0.0)
            sums = self.gradients.setdefault(name, {})
            for parameter, gradient in gradients[name].items():
                gradient.mul_(weight)
                sums[parameter] = sums[parameter] + gradient if parameter in sums else gradient

    def on_this_rank(self) -> tuple[Gradients, dict[str, Tensor]]:
        """The step's gradients and losses."""
        divisor = self.weight if self._divides else 1
        for sums in self.gradients.values():
            for gradient in sums.values():
                gradient.div_(divisor)
        return self.gradients, {name: loss / divisor for name, loss in self.losses.items()}

    def over_ranks(
        self, parameters: Mapping[str, list[Tensor]], all_sum: Callable[[Tensor], Tensor]
    ) -> tuple[Gradients, dict[str, Tensor]]:
        """The same for all ranks' sums together, whose dense ones travel as one flat tensor."""
        if not self.losses:
            return {}, {}
        slots = [(name, p) for name in self.losses for p in parameters[name]]
        local = [self.gradients[name].get(p) for name, p in slots]
        losses = torch.stack(list(self.losses.values()))
        facts = losses.new_tensor([self.weight, *(g is not None for g in local)])
        parts = [_dense_part(g, p) for (_, p), g in zip(slots, local, strict=True)]
        flat = all_sum(torch.cat([facts, losses, *parts]))
        facts, means = flat[: len(facts)], flat[len(facts) :]
        if self._divides:
            means.div_(facts[0])
        losses, *parts = means.split([len(losses), *(len(part) for part in parts)])

        # Reading the flags waits for the device, so only ranks that lack a gradient do.
        reached = facts[1:].tolist() if any(g is None for g in local) else [True] * len(local)
        gradients: Gradients = {name: {} for name in self.losses}
        for (name, parameter), own, part, used in zip(slots, local, parts, reached, strict=True):
            if own is not None and own.is_sparse:
                rows = all_sum(own)
                gradients[name][parameter] = rows.div_(facts[0]) if self._divides else rows
            elif used:
                gradients[name][parameter] = _in_layout_of(parameter, part)
        return gradients, dict(zip(self.losses, losses.clone().unbind(), strict=True))


def _dense_part(gradient: Tensor | None, parameter: Tensor) -> Tensor:
    if gradient is None:
        return parameter.new_zeros(parameter.numel())
    return parameter.new_zeros(0) if gradient.is_sparse else gradient.flatten()


def _in_layout_of(parameter: Tensor, flat: Tensor) -> Tensor:
    gradient = flat.view(parameter.shape)
    if parameter.is_contiguous() and parameter.dtype == flat.dtype:
        return gradient
    return torch.empty_like(parameter).copy_(gradient)  # fused kernels need equal strides
