"""Which parameters a loss's key stands for, and a table of them."""

import re
from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from torchport_compat.errors import ConfigError, suggest

_ROOT = "model"
_WRAPPERS = ("_orig_mod",)  # what torch.compile puts into names


def matching_parameters(model: nn.Module, key: str) -> list[nn.Parameter]:
    """The parameters whose path holds all of the key's components in a row.

    "gen" matches `gen.fc.weight` and `nets.gen.bias`, but not `regen.weight`. Dots and slashes
    both part components. The model itself is "model", unless one of its parts has that name.
    """
    wanted = _components(key)
    paths = [(_components(name), p) for name, p in model.named_parameters(remove_duplicate=False)]
    for prefix in ([], [_ROOT]) if wanted else ():
        if found := [p for path, p in paths if _holds(prefix + path, wanted)]:
            return list(dict.fromkeys(found))
    parts = [name for name, _ in model.named_children()] or [_ROOT]
    components = {component for path, _ in paths for component in path}
    raise ConfigError(
        f"The loss key {key!r} matches no parameter of the model.{suggest(key, components)} A key "
        f"is one or more whole components of a parameter's path, such as: {', '.join(parts[:8])}."
    )


def parameter_names(model: nn.Module, optimizers: Mapping[str, Optimizer]) -> dict[str, list[str]]:
    """For each optimizer, the names of its parameters, in the order of its state dictionary."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    held = {
        name: [p for group in optimizer.param_groups for p in group["params"]]
        for name, optimizer in optimizers.items()
    }
    if any(p not in names for parameters in held.values() for p in parameters):
        raise ConfigError(
            "get_trainable_variables returned a tensor that is not a parameter of the model, so it "
            "would not be saved. Make it one."
        )
    return {name: [names[p] for p in parameters] for name, parameters in held.items()}


def parameter_table(model: nn.Module, optimizers: Mapping[str, Optimizer]) -> str:
    """Each optimizer's parameters with their shapes and sizes, then those that none of them has."""
    parameters = dict(model.named_parameters())
    owned = parameter_names(model, optimizers)
    sections = {f"{key} ({type(optimizers[key]).__name__})": names for key, names in owned.items()}
    trained = {name for names in owned.values() for name in names}
    if rest := [name for name in parameters if name not in trained]:
        sections["in no optimizer"] = rest
    width = max(map(len, parameters))
    lines = []
    for title, names in sections.items():
        lines.append(f"{title}: {sum(parameters[name].numel() for name in names):,} values")
        for name in names:
            p = parameters[name]
            note = "" if p.requires_grad else "  frozen"
            lines.append(f"  {name:<{width}}  {list(p.shape)!s:>20}  {p.numel():>12,}{note}")
    return "\n".join(lines)


def _components(path: str) -> list[str]:
    return [part for part in re.split(r"[./]", path) if part and part not in _WRAPPERS]


def _holds(path: list[str], wanted: list[str]) -> bool:
    return any(path[start : start + len(wanted)] == wanted for start in range(len(path)))
