"""How far a student's outputs are from its teacher's."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchport_compat.recipes.modifiers import Distillation
from torchport_compat.torch_utils.trees import leaves_with_paths

Pair = tuple[Tensor, Tensor]  # the student's logits and the teacher's


def distillation_loss(pairs: Iterable[Pair], temperature: float) -> Tensor:
    """`T² KL(teacher || student)` over the last axis, averaged over the others, then over pairs."""
    losses = []
    for pair in pairs:
        dtype = torch.promote_types(pair[0].dtype, torch.float32)
        student, teacher = ((logits.to(dtype) / temperature).log_softmax(-1) for logits in pair)
        # A class that is masked with -inf would give 0 * inf.
        is_possible = teacher != -torch.inf
        student, teacher = student.where(is_possible, 0), teacher.where(is_possible, 0)
        # torch-xla has no gradient of its own for `kl_div`.
        losses.append((teacher.exp() * (teacher - student)).sum(-1).mean())
    return torch.stack(losses).mean() * temperature**2


def output_pairs(student: Any, teacher: Any, modifier: Distillation) -> dict[str, Pair]:
    """The outputs that `modifier` compares, by name. A lone tensor stands for any one key."""
    keys = modifier.output_keys
    own, taught = (_named(outputs) for outputs in (student, teacher))
    if keys is None:
        keys = tuple(name for name, value in own.items() if _is_logits(value))
    elif isinstance(student, Tensor):
        keys = keys[:1]
    pairs = {}
    for key in keys:
        found: list[Any] = []
        for role, outputs, named in (("student", student, own), ("teacher", teacher, taught)):
            value = outputs if isinstance(outputs, Tensor) and len(keys) == 1 else named.get(key)
            if not _is_logits(value):
                modifier.refuse(
                    f"the {role} has no logits called {key!r}; its outputs are {list(named)}",
                    "Name outputs that both have in distill_output_keys.",
                )
            found.append(value)
        logits, targets = pairs[key] = found[0], found[1]
        if logits.shape != targets.shape:
            modifier.refuse(
                f"the output {key!r} is {list(logits.shape)} in the student, but "
                f"{list(targets.shape)} in the teacher",
                "Name outputs of equal shapes in distill_output_keys.",
            )
    if all(logits.shape[-1] == 1 or logits.dim() == 1 for logits, _ in pairs.values()):
        modifier.refuse(
            "no output has several classes along its last axis, so there is nothing to learn",
            "Have both networks give a logit for each class.",
        )
    return pairs


def _named(outputs: Any) -> dict[str, Any]:
    """Each leaf by its path, such as "logits" or "0". A lone tensor is called "output"."""
    return {".".join(map(str, path)) or "output": x for path, x in leaves_with_paths(outputs)}


def _is_logits(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 0
