"""What TensorFlow's optimizers share: slots, the global step and the rule for sparse gradients."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from torchport.optim.bucket import Bucket
from torchport.optim.clock import Clock, LearningRate, rate_at
from torchport.optim.settings import check_setting
from torchport_compat.errors import ConfigError, suggest
from torchport_compat.torch_utils.torch_internals import has_step_observers

Group = dict[str, Any]

# The slots of a weight that gets no gradient decay into denormal numbers, stay there, and slow a
# CPU many times over. TensorFlow has the CPU flush them; here they are cleared on their way down.
_FLUSH_EVERY = 32
_FLUSH_BELOW = 1e-32

_FUSED_DTYPES = (torch.float32, torch.float64)
_SETTINGS_OF_TORCH = ("weight_decay", "betas", "eps", "nesterov", "amsgrad", "maximize")


class TFOptimizer(Optimizer):
    """The base class of the optimizers that follow TensorFlow's update rules.

    A parameter's state holds its slots under TensorFlow's names, and `step`, the number of updates
    it has had. A parameter with no gradient is left alone. A sparse gradient updates only the rows
    that it names, in the parameter and in its slots. In a group with `"rows_only": True`, a dense
    gradient updates only the rows in which it is not zero.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        name: The name that TensorFlow gave this optimizer's slots.
        **settings: The rule's constants, which become the defaults of each parameter group.

    Attributes:
        tf_name: The name that TensorFlow gives this optimizer's slots, such as "Adam".

    Example:
        >>> optimizer = torchport.optim.AdamOptimizer(nn.Linear(1, 1).parameters())
        >>> isinstance(optimizer, TFOptimizer), optimizer.slot_names
        (True, ('m', 'v'))
    """

    _slots: ClassVar[Mapping[str, float | str]] = {}  # first values, or the settings that hold them
    _positive_settings: ClassVar[tuple[str, ...]] = ()
    _has_decaying_slots: ClassVar[bool] = False
    _updates_absent_rows: ClassVar[bool] = False
    _tables: Collection[tuple[int, int]] = ()  # by place, since XLA replaces parameters

    def __init__(
        self, params: ParamsT, learning_rate: LearningRate, name: str, **settings: Any
    ) -> None:
        self.tf_name = name
        self._learning_rate = learning_rate
        self._clock = Clock()
        super().__init__(params, {"lr": rate_at(learning_rate, 0), **self._checked(settings)})

    @property
    def slot_names(self) -> tuple[str, ...]:
        """The slots in the order that TensorFlow makes them: `w/Adam`, then `w/Adam_1`."""
        return self._slot_names(self.param_groups[0])

    def set_global_step(self, step: int) -> None:
        """Say which step comes next, for a scheduled rate and AdagradDA. `step()` counts on."""
        self._clock.set(self, int(step))

    def load_slots(
        self, parameter: Tensor, slots: Mapping[str, Tensor], updates: int, *, copy: bool = True
    ) -> None:
        """Copy in all of a parameter's slots, laid out like it, as they were after `updates`.

        With `copy=False` the tensors themselves are kept, and must have its device and dtype.
        """
        for group in self.param_groups:
            if any(parameter is member for member in group["params"]):
                self._check_slots(group, parameter, slots)
                if copy:
                    slots = {name: _laid_out_like(parameter, slot) for name, slot in slots.items()}
                self.state[parameter] = {"step": int(updates), **slots}
                return
        raise ConfigError("This parameter is not one of the optimizer's. Add it to a group first.")

    def mark_tables(self, parameters: Iterable[Tensor]) -> None:
        """Keep these to the sparse rule where their gradients have to be dense, as on XLA."""
        tables = set(parameters)
        self._tables = {
            (number, index)
            for number, group in enumerate(self.param_groups)
            for index, parameter in enumerate(group["params"])
            if parameter in tables
        }

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Return the closure's loss, if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for number, group in enumerate(self.param_groups):
                self._step_group(number, group)
        self._clock.advance(self)
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper costs as much as a small step. Only hooks and profilers need it."""
        observed = Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return (observed if has_step_observers(self) else func)(self, *args, **kwargs)

        return step

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters with settings of their own. `learning_rate` and `lr` mean the same."""
        group = dict(param_group)
        learning_rate = group.pop("learning_rate", group.pop("lr", self._learning_rate))
        for key in group.keys() - self.defaults.keys():
            # Other keys are the user's labels, as in torch.
            if key in _SETTINGS_OF_TORCH:
                raise ConfigError(
                    f"{type(self).__name__} has no setting {key!r}.{suggest(key, self.defaults)} "
                    f"Its settings are: {', '.join(self.defaults)}."
                )
        group |= self._checked({key: group[key] for key in self.defaults if key in group})
        step = self.param_groups[0]["global_step"] if self.param_groups else 0
        group |= {"lr": rate_at(learning_rate, step), "global_step": step}
        super().add_param_group(group)
        if callable(learning_rate):
            self._clock.schedules[len(self.param_groups) - 1] = learning_rate

    def zero_grad(self, set_to_none: bool = True) -> None:
        """torch's tells the profiler first, which costs far more than the clearing."""
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=False):
            if missing := {"global_step", *self.defaults} - saved.keys():
                raise ConfigError(
                    f"The state has no {', '.join(sorted(missing))}, so {type(self).__name__} did "
                    "not save it. Use the optimizer that did, or load the weights alone."
                )
            for parameter, index in zip(group["params"], saved["params"], strict=False):
                if state := state_dict["state"].get(index):
                    slots = {name: slot for name, slot in state.items() if name != "step"}
                    self._check_slots(saved, parameter, slots)
        super().load_state_dict(state_dict)
        self.set_global_step(self.param_groups[0]["global_step"])

    def __getstate__(self) -> dict[str, Any]:
        ours = {
            name: getattr(self, name) for name in ("tf_name", "_learning_rate", "_clock", "_tables")
        }
        return {**super().__getstate__(), **ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        del self.defaults["differentiable"]  # torch adds it here; it is no setting of ours

    def _update(self, bucket: Bucket, group: Group) -> None:
        """Apply the rule in place, leaving the gradients as they are."""
        raise NotImplementedError

    def _slot_names(self, group: Group) -> tuple[str, ...]:
        return tuple(self._slots)

    def _takes_dense(self, group: Group) -> bool:
        """Whether a sparse gradient counts as zero in the rows that it leaves out."""
        return self._updates_absent_rows

    def _step_group(self, number: int, group: Group) -> None:
        names = self._slot_names(group)
        buckets: dict[object, Bucket] = {}
        for index, parameter in enumerate(group["params"]):
            grad = parameter.grad
            if grad is None:
                continue
            state = self.state[parameter]
            if not state:
                state.update(self._first_state(parameter, group))
            state["step"] = updates = state["step"] + 1
            if grad.is_sparse or (number, index) in self._tables:
                if not self._takes_dense(group):
                    self._update_rows(parameter, [state[name] for name in names], updates, group)
                    continue
                grad = grad.to_dense()
            elif group.get("rows_only"):
                self._update_nonzero_rows(parameter, [state[n] for n in names], updates, group)
                continue
            fusable = _is_fusable(parameter)
            key = (parameter.device, parameter.dtype, updates, fusable)
            if (bucket := buckets.get(key)) is None:
                bucket = buckets[key] = Bucket([], [], [[] for _ in names], updates, fusable)
            if fusable:
                # Fused kernels walk raw memory, and on a CPU they never check its layout.
                strides = parameter.stride()
                if grad.stride() != strides:
                    grad = _with_strides_of(parameter, grad)
                for name in names:
                    if state[name].stride() != strides:
                        state[name] = _laid_out_like(parameter, state[name])
            bucket.params.append(parameter)
            bucket.grads.append(grad)
            for slots, name in zip(bucket.slots, names, strict=True):
                slots.append(state[name])
        for bucket in buckets.values():
            self._update_and_flush(bucket, group)

    def _update_rows(
        self, parameter: Tensor, slots: list[Tensor], updates: int, group: Group
    ) -> None:
        grad, wholes = parameter.grad, [parameter, *slots]
        assert grad is not None

        def updated(parts: list[Tensor], gradient: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
            bucket = Bucket(parts[:1], [gradient], [[part] for part in parts[1:]], updates, False)
            self._update_and_flush(bucket, group)
            return zip(wholes, parts, strict=True)

        if not grad.is_sparse:
            is_used = (grad != 0).any(1, keepdim=True)
            for whole, part in updated([whole.clone() for whole in wholes], grad):
                whole.copy_(torch.where(is_used, part, whole))
            return
        grad = grad.coalesce()  # TensorFlow also sums the rows that repeat
        index = grad.indices().unbind()
        # For whole rows, index_select is several times quicker than indexing.
        parts = [w.index_select(0, *index) if len(index) == 1 else w[index] for w in wholes]
        for whole, part in updated(parts, grad.values()):
            whole.index_put_(index, part)

    def _update_nonzero_rows(
        self, parameter: Tensor, slots: list[Tensor], updates: int, group: Group
    ) -> None:
        """With no shape that depends on the values, which XLA would compile anew."""
        grad, wholes = parameter.grad, [parameter, *slots]
        assert grad is not None
        is_used = grad.reshape(len(grad), -1).ne(0).any(1).reshape(-1, *[1] * (grad.ndim - 1))
        copies = [[whole.clone()] for whole in wholes]
        self._update_and_flush(Bucket(copies[0], [grad], copies[1:], updates, False), group)
        for whole, (updated,) in zip(wholes, copies, strict=True):
            whole.copy_(torch.where(is_used, updated, whole))

    def _update_and_flush(self, bucket: Bucket, group: Group) -> None:
        self._update(bucket, group)
        if bucket.fusable:  # or a later backward pass would use the new weights without an error
            torch.autograd.graph.increment_version(bucket.params)
        if self._has_decaying_slots and bucket.updates % _FLUSH_EVERY == 0:
            for slots in bucket.slots:
                for slot in slots:
                    if slot.is_cpu and slot.dtype == torch.float32:
                        torch.hardshrink(slot, _FLUSH_BELOW, out=slot)

    def _first_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        state: dict[str, Any] = {"step": 0}
        for name in self._slot_names(group):
            first = self._slots[name]
            state[name] = torch.full_like(
                parameter, group[first] if isinstance(first, str) else first
            )
        return state

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: check_setting(name, value, positive=name in self._positive_settings)
            for name, value in settings.items()
        }

    def _check_slots(self, group: Group, parameter: Tensor, slots: Mapping[str, Tensor]) -> None:
        names = self._slot_names(group)
        if set(slots) != set(names):
            raise ConfigError(
                f"{type(self).__name__} has the slots {list(names)}, but was given {list(slots)}. "
                "Use the optimizer and the settings that the run was trained with."
            )
        for name, slot in slots.items():
            if tuple(slot.shape) != parameter.shape:
                raise ConfigError(
                    f"The slot {name!r} has the shape {list(slot.shape)}, but its parameter has "
                    f"{list(parameter.shape)}. Check that the state belongs to this model."
                )


def _is_fusable(parameter: Tensor) -> bool:
    return (
        (parameter.is_cpu or parameter.is_cuda)
        and parameter.dtype in _FUSED_DTYPES
        and (
            parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
        )
    )


def _with_strides_of(parameter: Tensor, grad: Tensor) -> Tensor:
    if parameter.is_contiguous() and grad.is_contiguous():  # they differ on axes of size 1 alone
        return grad.as_strided(parameter.shape, parameter.stride())
    return _laid_out_like(parameter, grad)


def _laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    return torch.empty_like(parameter).copy_(torch.as_tensor(value).detach())
