"""How many updates an optimizer has made, which need not be the step."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.roles import Kind, Role
from torchport_compat.mapping.forward_graph import ForwardGraph
from torchport_compat.mapping.names import token_order
from torchport_compat.printing import listed

_SMALLEST_POWER = 1e-36  # below this, float32 no longer keeps enough digits to count by

Powers = tuple[str, str]  # the names of one Adam's beta1_power and beta2_power


class UpdateCounts:
    """Finds each optimizer's count. `warnings` says where it had to guess."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        roles: Mapping[str, Role],
        step: int,
        graph: ForwardGraph | None,
    ) -> None:
        self._checkpoint, self._step, self._graph = checkpoint, step, graph
        self._counters = {n: role for n, role in roles.items() if role.kind is Kind.COUNTER}
        firsts = [name for name, role in self._counters.items() if role.slot == "beta1_power"]
        firsts.sort(key=lambda name: (roles[name].optimizer, token_order(name)))
        pairs = [(name, re.sub("(?s)(.*)beta1_", r"\1beta2_", name)) for name in firsts]
        self._powers = [pair for pair in pairs if pair[1] in checkpoint]
        self.warnings: list[str] = []

    def plain(self, number: int) -> int:
        """The count that a Keras optimizer stores, or else the step."""
        for name, role in self._counters.items():
            if role.slot in ("iter", "iteration", "iterations") and role.optimizer == number:
                return int(self._checkpoint[name])
        return self._step

    def adam(self, betas: Sequence[float], place: tuple[int, int], variable: str, slot: str) -> int:
        """The count of an Adam, from its powers, which hold `beta ** (updates + 1)`.

        Args:
            betas: The optimizer's.
            place: Which of the user's Adams it is, and how many there are.
            variable: One of the variables that it trains.
            slot: One of its slots for that variable.
        """
        candidates = self._candidates(place, variable, slot)
        if not candidates:
            return self.plain(place[0])
        values = [[float(self._checkpoint[name]) for name in pair] for pair in candidates]
        chosen = min(place[0], len(values) - 1)
        if any(powers != values[chosen] for powers in values):
            self.warnings.append(
                f"Nothing says which of {listed([pair[0] for pair in candidates])} counts this "
                f"Adam's updates, so {candidates[chosen][0]} was taken. Pass all the run's "
                "optimizers in the order they were made, or give updates=."
            )
        return self._count([float(np.float32(beta)) for beta in betas], values[chosen])

    def _candidates(self, place: tuple[int, int], variable: str, slot: str) -> list[Powers]:
        if graph := self._graph:
            for read in map(graph.variables_read, graph.applies(variable)):
                if slot in read and (named := [pair for pair in self._powers if pair[0] in read]):
                    return named
        scopes = [pair[0].rpartition("/")[0] for pair in self._powers]
        pairs = zip(self._powers, scopes, strict=True)
        near = [pair for pair, scope in pairs if scope and variable.startswith(f"{scope}/")]
        if len(near) == 1:
            return near
        if len(self._powers) == place[1] and len(set(scopes)) == 1:
            return [self._powers[place[0]]]
        return self._powers

    def _count(self, betas: Sequence[float], powers: Sequence[float]) -> int:
        counts = [
            math.log(power) / math.log(beta) - 1
            for beta, power in zip(betas, powers, strict=True)
            if power > _SMALLEST_POWER and 0 < beta < 1
        ]
        if not counts:  # the bias correction ended long ago, and must not begin again
            ended = math.log(1e-8) / math.log(max(betas)) if 0 < max(betas) < 1 else 0
            return max(self._step, math.ceil(ended))
        updates = round(counts[-1])
        if updates >= 0 and all(abs(count - updates) < 0.05 + 1e-4 * updates for count in counts):
            return updates
        self.warnings.append(
            f"Adam's beta powers ({powers[0]:.6g}, {powers[1]:.6g}) do not come from beta1 = "
            f"{betas[0]:.6g} and beta2 = {betas[1]:.6g}. The run used other betas; set them on "
            f"the optimizer. The step, {self._step}, is used as its update count."
        )
        return self._step
