"""Averaging gradients with DistributedDataParallel, for networks that it would refuse.

Its reducer wants a dense gradient for every parameter in every step. `find_unused_parameters`
lifts a part of that, but it costs one more exchange a step, and warns whenever it finds none.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torchport.runtime import lightning_internals
from torchport.runtime.distributed.collectives import all_sum, any_rank
from torchport.runtime.distributed.links import Links, find_links
from torchport.runtime.steps.gradients import StepSum, graph_of, leaves_of, trainable
from torchport_compat.torch_utils import torch_internals


class Reducer:
    """Keeps DDP's reducer supplied, and averages without it in a step that it cannot serve.

    Those are steps with sparse gradients, and steps that train other parameters than were
    trainable when DDP wrapped the module.
    """

    def __init__(self, ddp: DistributedDataParallel, trainer: Trainer) -> None:
        self._ddp, self._trainer = ddp, trainer
        # Each rank keeps its own statistics and RNN states. Rank 0's are shared before any use.
        ddp.broadcast_buffers = False
        self._parameters = [p for p in ddp.parameters() if p.requires_grad]
        self._known = set(self._parameters)
        self._is_sparse = any(getattr(layer, "sparse", False) is True for layer in ddp.modules())
        self._is_first = True
        self._is_bypassed = False
        self._searches = not (ddp.find_unused_parameters or ddp.static_graph)
        self._reached: set[Tensor] = set()  # by this rank, in this step
        self._votes: Tensor | None = None  # for each parameter, the ranks that reached it
        if self._searches and not self._is_sparse:
            self._settle_buckets()

    def prepare(
        self, loss: Tensor, sums: Tensor, optimizer: Optimizer, ends_step: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the loss to differentiate, and `sums` added over the ranks."""
        nodes = graph_of(loss)
        if self._is_first:
            is_sparse = any(map(torch_internals.makes_sparse_gradient, nodes))
            self._is_sparse |= any_rank(self._trainer, is_sparse)[0]
            self._is_first = False
        reached = leaves_of(nodes)
        if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
            reached = {*self._known}  # a reentrant checkpoint hides its parameters
        self._reached |= reached
        if ends_step and (self._is_sparse or self._has_changed(optimizer)):
            self.bypass()
        elif ends_step and self._searches:
            is_complete = reached >= self._known
            votes = sums.new_tensor([is_complete or p in self._reached for p in self._parameters])
            joined = all_sum(self._trainer, torch.cat([sums, votes]))
            sums, self._votes = joined.split([len(sums), len(votes)])
            missing = [] if is_complete else [p for p in self._parameters if p not in reached]
            return loss + _zero_from(missing) if missing else loss, sums
        return loss, all_sum(self._trainer, sums)

    def expect_backward(self, loss: Tensor) -> None:
        """Do what DDP does after a forward pass, for a loss that is computed without it."""
        lightning_internals.prepare_for_backward(self._ddp, loss)

    def skip_gloo(self) -> None:
        """Have two forked ranks average their buckets in shared memory, to the same bits."""

        def average(links: Links, bucket: torch.distributed.GradBucket) -> Future[Tensor]:
            links.add_pair(gradients := bucket.buffer().div_(2))
            (done := Future[Tensor]()).set_result(gradients)
            return done

        if self._trainer.world_size == 2 and (links := find_links(2)):
            with suppress(RuntimeError):  # the user has registered a hook, and DDP takes only one
                self._ddp.register_comm_hook(links, average)

    def bypass(self) -> None:
        """Keep DDP out of the coming backward pass, which ends a step."""
        self._is_bypassed, self._ddp.require_backward_grad_sync = True, False

    def finish(self, optimizer: Optimizer, *, has_gradients: bool) -> None:
        """After a step's last backward pass, leave the averages in `grad`."""
        if self._is_bypassed and has_gradients:
            self._average(trainable(optimizer))
        elif self._votes is not None and not self._reached >= self._known:
            # Reading the votes waits for the device, so only ranks that lack a gradient do.
            for parameter, votes in zip(self._parameters, self._votes.tolist(), strict=True):
                if not votes:  # as in one process; a gradient of zero would let momentum act
                    parameter.grad = None
        self._ddp.require_backward_grad_sync = True
        self._is_bypassed, self._reached, self._votes = False, set(), None

    def _has_changed(self, optimizer: Optimizer) -> bool:
        is_frozen = not all(parameter.requires_grad for parameter in self._parameters)
        return is_frozen or not self._known.issuperset(trainable(optimizer))

    def _average(self, parameters: list[Tensor]) -> None:
        total = StepSum()
        own = {p: p.grad for p in parameters if p.grad is not None}
        total.add({"": own}, {"": torch.zeros((), device=parameters[0].device)}, 1)
        means, _ = total.over_ranks({"": parameters}, partial(all_sum, self._trainer))
        for parameter, gradient in means[""].items():
            parameter.grad = gradient

    def _settle_buckets(self) -> None:
        """Have DDP regroup its buckets now, and not after the first step.

        With over two ranks, the order of the additions depends on the buckets. A resumed run's
        first step would round differently from the same step of an unbroken run.
        """
        loss = _zero_from(self._parameters)
        self.expect_backward(loss)
        loss.backward()
        for parameter in self._parameters:
            parameter.grad = None


def _zero_from(parameters: Iterable[Tensor]) -> Tensor:
    """A zero that gives each parameter a gradient of zeros, the last one first."""
    return torch.stack([p.flatten()[:0].sum().float() for p in parameters]).sum()
