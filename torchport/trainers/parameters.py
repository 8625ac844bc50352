"""Which parameters a loss's key stands for, and a table of them."""

import re
from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from torchport_compat.errors import ConfigError, suggest
from torchport_compat.printing import listed, table
from torchport_compat.torch_utils.optimizers import parameters_of
from torchport_compat.torch_utils.wrappers import uncompiled_name

_ROOT = "model"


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
        f"is one or more whole components of a parameter's path, such as: {listed(parts, 8)}."
    )


def parameter_names(model: nn.Module, optimizers: Mapping[str, Optimizer]) -> dict[str, list[str]]:
    """For each optimizer, the names of its parameters, in the order of its state dictionary."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    held = {name: parameters_of(optimizer) for name, optimizer in optimizers.items()}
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
    rows = {
        name: [f"  {name}", str(list(p.shape)), f"{p.numel():,}", "frozen" * (not p.requires_grad)]
        for name, p in parameters.items()
    }
    line_of = dict(zip(rows, table(list(rows.values()), right=(1, 2)).splitlines(), strict=True))
    lines = []
    for title, names in sections.items():
        lines.append(f"{title}: {sum(parameters[name].numel() for name in names):,} values")
        lines += [line_of[name] for name in names]
    return "\n".join(lines)


def _components(path: str) -> list[str]:
    return [part for part in re.split(r"[./]", uncompiled_name(path)) if part]


def _holds(path: list[str], wanted: list[str]) -> bool:
    return any(path[start : start + len(wanted)] == wanted for start in range(len(path)))
