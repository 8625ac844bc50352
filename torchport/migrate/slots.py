"""Carrying an optimizer's slots and its count of updates over to a torch optimizer."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchport.migrate.keras_optimizer import keras_family
from torchport.migrate.update_counts import UpdateCounts
from torchport.optim import TFOptimizer
from torchport.optim.keras.base import KerasOptimizer
from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.roles import Kind, Role
from torchport_compat.mapping.forward_graph import ForwardGraph
from torchport_compat.mapping.plan import Match
from torchport_compat.mapping.values import (
    assemble,
    by_parameter,
    can_read_into,
    read_into,
    read_tensor,
)
from torchport_compat.printing import listed

Group = Mapping[str, Any]

_KERAS_SLOT_NAMES = {
    "Adadelta": ("accum_grad", "accum_var"),
    "Adagrad": ("accumulator",),
    "Adam": ("m", "v"),
    "Ftrl": ("accumulator", "linear"),
}


class SlotLayout(NamedTuple):
    """The state that an optimizer keeps for a parameter.

    Attributes:
        family: TensorFlow's name for the optimizer, or None if it has no such optimizer.
        keys: The key in `optimizer.state` for each of TensorFlow's slots, in their order; None for
            one that this optimizer has no use for.
        caveat: How the arithmetic departs from TensorFlow's, if it does.
    """

    family: str | None
    keys: tuple[str | None, ...] = ()
    caveat: str | None = None


def slot_layout(optimizer: Optimizer, group: Group) -> SlotLayout:
    """What corresponds to `optimizer` in TensorFlow."""
    if isinstance(optimizer, TFOptimizer):
        ours = next(
            c for c in type(optimizer).__mro__ if c.__module__.startswith("torchport.optim")
        )
        if isinstance(optimizer, KerasOptimizer):
            return SlotLayout(
                keras_family(ours.__name__.removeprefix("Keras")), optimizer.slot_names
            )
        return SlotLayout(ours.__name__.removesuffix("Optimizer"), optimizer.slot_names)
    if isinstance(optimizer, torch.optim.SGD) and not group["dampening"]:
        if not group["momentum"]:
            return SlotLayout("GradientDescent")
        return SlotLayout("Momentum", ("momentum_buffer",))
    if isinstance(optimizer, torch.optim.Adam) and not group["amsgrad"]:
        return SlotLayout(
            "Adam", ("exp_avg", "exp_avg_sq"), "adds epsilon after the bias correction"
        )
    if isinstance(optimizer, torch.optim.Adagrad):
        return SlotLayout("Adagrad", ("sum",))
    if isinstance(optimizer, torch.optim.Adadelta):
        return SlotLayout("Adadelta", ("square_avg", "acc_delta"))
    if isinstance(optimizer, torch.optim.RMSprop) and not group["momentum"]:
        keys = ("square_avg", "grad_avg", None) if group["centered"] else ("square_avg", None)
        return SlotLayout("RMSProp", keys, "adds epsilon outside the square root")
    return SlotLayout(None)


@dataclass
class PendingState:
    """State that has been read, but not yet given to the optimizers.

    Attributes:
        slots: Each slot's parameter.
        warnings: What could not be carried faithfully.
        writes: The calls that hand the state over.
    """

    slots: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    writes: list[Callable[[], None]] = field(default_factory=list)

    def write(self) -> None:
        for write in self.writes:
            write()


class SlotReader:
    """Assigns a checkpoint's slots to optimizers, which come in TensorFlow's order."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        roles: Mapping[str, Role],
        matches: Sequence[Match],
        tensors: Mapping[str, Tensor],
        step: int,
        graph: ForwardGraph | None,
    ) -> None:
        self._checkpoint, self._roles, self._step = checkpoint, roles, step
        self._counts = UpdateCounts(checkpoint, roles, step, graph)
        self._matches = by_parameter(matches)
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self._slots: dict[str, list[str]] = defaultdict(list)  # by weight, in order
        slots = [name for name, role in roles.items() if role.kind is Kind.SLOT]
        for name in sorted(slots, key=lambda n: (roles[n].optimizer, roles[n].position or 0)):
            self._slots[roles[name].owner or ""].append(name)
        self._taken: set[tuple[str, str]] = set()  # a slot, and a parameter that has it
        self._carried = PendingState()
        self._is_keras = any(role.slot in ("iter", "iterations") for role in roles.values())

    def read(self, optimizers: Sequence[Optimizer], updates: int | None) -> PendingState:
        """Read the state of each optimizer. `updates` overrides what the checkpoint says."""
        families = [slot_layout(item, item.param_groups[0]).family for item in optimizers]
        for index, (optimizer, family) in enumerate(zip(optimizers, families, strict=True)):
            self._read_one(
                optimizer, (families[:index].count(family), families.count(family)), updates
            )
            if hasattr(optimizer, "set_global_step"):
                self._carried.writes.append(partial(optimizer.set_global_step, self._step))
        owners = {m.variable: None for matches in self._matches.values() for m in matches}
        slots = [name for owner in owners for name in self._slots.get(owner, ())]
        if optimizers and (left := [name for name in slots if name not in self._carried.slots]):
            kinds = sorted({self._roles[name].optimizer_name or "an optimizer" for name in left})
            self._carried.warnings.append(
                f"{len(left)} slots of {' and '.join(kinds)} were not carried over "
                f"({listed(left, 2)}), so training will not follow TensorFlow's curve. Pass the "
                "optimizers that the run used, with its settings, in the order they were made."
            )
        self._carried.warnings += self._counts.warnings
        return self._carried

    def _read_one(self, optimizer: Optimizer, place: tuple[int, int], updates: int | None) -> None:
        label, before = type(optimizer).__name__, len(self._carried.slots)
        needs, is_stateful = SlotLayout(None), False
        for group in optimizer.param_groups:
            needs = slot_layout(optimizer, group)
            is_stateful |= bool(needs.keys) or needs.family is None
            found = [(p, self._take(p, needs, optimizer, group)) for p in group["params"]]
            if updates is None and any(state for _, state in found):
                updates = self._updates(
                    group, needs.family, place, next(reversed(self._carried.slots))
                )
            self._carried.writes += [
                partial(_write, optimizer, group, parameter, state, updates or 0)
                for parameter, state in found
                if state
            ]
        if is_stateful and len(self._carried.slots) == before:
            self._carried.warnings.append(
                f"The checkpoint has no optimizer slots that {label} can take, so it starts from "
                "its initial state."
            )
        elif needs.caveat:
            self._carried.warnings.append(
                f"The slots were carried over, but torch's {label} {needs.caveat}, so it drifts "
                f'from TensorFlow\'s. Use torchport.optim.create("{needs.family}Optimizer", ...).'
            )

    def _take(
        self, parameter: Tensor, needs: SlotLayout, optimizer: Optimizer, group: Group
    ) -> dict[str, Tensor]:
        """A parameter's state, or nothing if a slot is absent, as where it had no gradient."""
        name = self._names.get(id(parameter), "")
        matches = [match for match in self._matches.get(name, ()) if not match.adds]
        chosen = {m.variable: self._next_slots(m.variable, name, needs, optimizer) for m in matches}
        if not matches or not needs.keys or not all(chosen.values()):
            return {}
        velocities = [self._is_velocity(names[0]) for names in chosen.values()]
        is_velocity = needs.family == "Momentum" and all(velocities)
        if is_velocity and not group["lr"]:
            return {}
        state = {}
        for index, key in enumerate(needs.keys):
            slots = {variable: names[index] for variable, names in chosen.items()}
            self._carried.slots |= dict.fromkeys(slots.values(), name)
            if key is not None:
                state[key] = self._laid_out(parameter, matches, slots, group, is_velocity)
        return state

    def _laid_out(
        self,
        parameter: Tensor,
        matches: Sequence[Match],
        slots: Mapping[str, str],
        group: Group,
        is_velocity: bool,
    ) -> Tensor:
        """One slot, as a new tensor on the CPU with the parameter's dtype and strides."""
        slot = torch.empty_like(parameter, device="cpu")
        first = slots[matches[0].variable]
        if not is_velocity and can_read_into(slot, matches, self._checkpoint.info(first).shape):
            read_into(slot, matches[0], self._checkpoint, first)
            return slot
        rest = slot.new_zeros(()).expand(slot.shape)
        value = assemble(matches, partial(self._read_slot, slots), rest)
        return slot.copy_(value / -float(group["lr"]) if is_velocity else value)

    def _is_velocity(self, slot: str) -> bool:
        """Whether it is that of Keras's SGD, which holds minus the rate times `tf.train`'s."""
        role = self._roles[slot]
        is_keras = role.optimizer_name == "SGD" or (role.optimizer_name is None and self._is_keras)
        return is_keras and role.slot == "momentum" and len(self._slots[role.owner or ""]) == 1

    def _read_slot(self, slots: Mapping[str, str], variable: str) -> Tensor:
        return read_tensor(self._checkpoint, slots[variable])

    def _next_slots(
        self, variable: str, parameter: str, needs: SlotLayout, optimizer: Optimizer
    ) -> list[str]:
        """The first set of a variable's slots that no earlier optimizer took for `parameter`."""
        shape = self._checkpoint.info(variable).shape
        own = self._slots.get(variable, [])
        if needs.family == "Momentum" and own and self._is_velocity(own[0]):
            return own if self._checkpoint.info(own[0]).shape == shape else []
        labels = (needs.family, getattr(optimizer, "tf_name", needs.family), None)
        free = [
            name
            for name in self._slots.get(variable, ())
            if self._roles[name].optimizer_name in labels
            and (name, parameter) not in self._taken
            and self._checkpoint.info(name).shape == shape
        ]
        numbered = [name for name in free if self._roles[name].position is not None]
        if numbered and self._roles[numbered[0]].optimizer_name:
            # Three slots of a centered RMSProp are not two of a plain one and a spare.
            found = [] if len(numbered) % max(len(needs.keys), 1) else numbered[: len(needs.keys)]
        else:
            by_name = {self._roles[name].slot: name for name in reversed(free)}
            wanted = _KERAS_SLOT_NAMES.get(needs.family or "", ())
            wanted = optimizer.slot_names if isinstance(optimizer, KerasOptimizer) else wanted
            found = [by_name[slot] for slot in wanted] if by_name.keys() >= set(wanted) else []
        self._taken.update((name, parameter) for name in found)
        return found

    def _updates(self, group: Group, family: str | None, place: tuple[int, int], slot: str) -> int:
        """The count of the optimizer that `slot` was assigned to."""
        if family != "Adam":
            return self._counts.plain(place[0])
        keys = ("beta_1", "beta_2") if "beta_1" in group else ("beta1", "beta2")
        betas = group.get("betas") or [group[key] for key in keys]
        return self._counts.adam(betas, place, self._roles[slot].owner or "", slot)


def _write(
    optimizer: Optimizer, group: Group, parameter: Tensor, state: Mapping[str, Tensor], updates: int
) -> None:
    slots = {key: value.to(parameter.device) for key, value in state.items()}
    if isinstance(optimizer, TFOptimizer):
        optimizer.load_slots(parameter, slots, updates, copy=False)
        return
    if not isinstance(optimizer, torch.optim.SGD):
        device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
        slots["step"] = torch.tensor(float(updates), device=device)
    optimizer.state[parameter] = slots
