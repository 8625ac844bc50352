"""Running a recipe's distillation: finding the student's outputs, and adding the teacher's loss."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchport.data.batches import count_examples
from torchport.recipes import run_warnings
from torchport.recipes.divergence import distillation_loss, output_pairs
from torchport.recipes.schedule import Schedule
from torchport.recipes.teacher import Call, Teacher
from torchport.recipes.translated_calls import FeatureCalls
from torchport.runtime.logic import StepLogic, network_of
from torchport_compat.errors import ConfigError
from torchport_compat.recipes.modifiers import Distillation
from torchport_compat.torch_utils.wrappers import unwrap

_HAND_OVER = "In training_step, call `loss = callback.distill(loss, outputs, inputs)`."


class Distiller:
    """Blends each batch's loss with the teacher's, in the steps that the schedule says.

    Attributes:
        terms: The two parts of the latest blended loss.
    """

    def __init__(self, schedule: Schedule, module: nn.Module, teacher: Teacher) -> None:
        self.terms: dict[str, Tensor] = {}
        self._spans = [
            (modifier, *schedule.distillation_steps(modifier))
            for modifier in schedule.recipe.of_type(Distillation)
        ]
        self._module, self._teacher = module, teacher
        self._network = network = unwrap(network_of(module))
        # A LightningModule often holds the network, and need not have a forward of its own.
        parts = dict(network.named_children()) if network is module else {}
        self._parts = {n: p for n, p in parts.items() if next(p.parameters(), None) is not None}
        self._hooks = {
            part: partial(self._note, path) for path, part in {"": network, **self._parts}.items()
        }
        self._features = FeatureCalls(network)
        self._due: list[Distillation] = []
        self._calls: list[Call] | None = None
        self._is_handed_over = self._has_checked = False
        self._by_hand: bool | None = None  # how the earlier steps were blended

    def step_module_losses(
        self, compute: Callable[[Any], Mapping[str, Tensor]], batch: Any, step: int
    ) -> Mapping[str, Tensor]:
        """`compute(batch)`, a StepModule's losses, with the teacher's share."""
        module = self._module
        assert isinstance(module, StepLogic)
        with self._watching(step) as calls, self._features.watching() as inner_calls:
            module.fit_state.penalty = None
            module.fit_state.on_outputs = lambda out, args: calls.append(Call("", args, {}, out))
            try:
                losses = compute(batch)
            finally:
                module.fit_state.on_outputs = None
        if not losses or not self._is_due:
            return losses
        self._keep_to(by_hand=False)
        loss, *others = losses.values()
        if any(other is not loss for other in others):
            raise ConfigError(
                f"Distillation blends one loss, but this step has several: {', '.join(losses)}. "
                "Call the RecipeCallback's `distill` on the one that the teacher is to guide."
            )
        calls = calls or [*filter(None, map(self._features.as_forward, inner_calls))]
        examples = count_examples(batch) if module.loss_reduction == "sum" else 1
        blended = self._blend(loss, self._students(calls), module.fit_state.penalty, examples)
        return dict.fromkeys(losses, blended)

    def training_step_result(self, run: Callable[[], Any], step: int) -> Any:
        """`run()`, any other module's `training_step`, with the teacher's share in its loss."""
        with self._watching(step) as calls:
            result = run()
        if not self._is_due:
            return result
        if result is None and self._module.automatic_optimization:
            return None
        self._keep_to(by_hand=False)
        if not self._module.automatic_optimization:
            raise ConfigError(f"This module makes its own backward pass. {_HAND_OVER}")
        if isinstance(result, Mapping):
            return {**result, "loss": self._blend(result["loss"], self._students(calls))}
        return self._blend(result, self._students(calls))

    def hand_over(self, loss: Tensor, call: Call) -> Tensor:
        """Blend `loss` now, which leaves the step's result alone."""
        if self._calls is None or not self._due:
            return loss
        self._is_handed_over = True
        self._keep_to(by_hand=True)
        return self._blend(loss, [call])

    def _keep_to(self, *, by_hand: bool) -> None:
        """Or else a step that the teacher is not to guide, such as a critic's, would be blended."""
        if self._by_hand not in (None, by_hand):
            raise ConfigError(
                "This module calls `distill` in some steps only. Call it in every step, and leave "
                "its result unused where the teacher is not to guide the loss."
            )
        self._by_hand = by_hand

    @property
    def _is_due(self) -> bool:
        return bool(self._due) and not self._is_handed_over

    @contextmanager
    def _watching(self, step: int) -> Iterator[list[Call]]:
        self._due = [m for m, begin, end in self._spans if begin <= step < end]
        self._is_handed_over, self.terms = False, {}
        calls: list[Call] = []
        self._calls = calls
        try:
            # Also outside the span, as compiled code would not notice hooks that came later.
            with ExitStack() as hooks:
                for part, hook in self._hooks.items():
                    hooks.enter_context(part.register_forward_hook(hook, with_kwargs=True))
                yield calls
        finally:
            self._calls = None

    def _note(self, path: str, _: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        if self._calls is not None and torch.is_grad_enabled():
            self._calls.append(Call(path, args, kwargs, outputs))

    def _students(self, calls: list[Call]) -> list[Call]:
        """The calls of the part of the module that the teacher stands for."""
        called = {call.path for call in calls}
        alike = [n for n in called - {""} if type(unwrap(self._parts[n])) is self._teacher.kind]
        if len(alike) == 1 and (len(self._parts) == 1 or "" not in called):
            called = set(alike)
        elif "" in called:
            called = {""}
        if len(called) != 1:
            found = f"calls {', '.join(sorted(called))}" if called else "never calls the network"
            raise ConfigError(
                f"The student's outputs are not known, since this step {found}. {_HAND_OVER}"
            )
        return [call for call in calls if call.path in called]

    def _as_classes(self, outputs: Any) -> Any:
        module = self._module
        return module.logits_to_distill(outputs) if isinstance(module, StepLogic) else outputs

    def _blend(
        self, loss: Tensor, calls: list[Call], penalty: Tensor | None = None, examples: int = 1
    ) -> Tensor:
        """Penalties keep their whole weight, as the optimizer's weight decay does."""
        task = loss = loss if penalty is None else loss - penalty
        for modifier in self._due:
            parts = []
            for call in calls:
                taught = self._as_classes(self._teacher.answer(call, modifier))
                pairs = output_pairs(self._as_classes(call.outputs), taught, modifier)
                parts.append(distillation_loss(pairs.values(), modifier.temperature))
                if not self._has_checked:
                    self._has_checked = True
                    run_warnings.warn_of_probabilities(modifier, pairs)
            divergence = torch.stack(parts).mean() * examples
            loss = (1 - modifier.hardness) * loss + modifier.hardness * divergence
            self.terms = {"task_loss": task.detach(), "teacher_loss": divergence.detach()}
        return loss if penalty is None else loss + penalty
