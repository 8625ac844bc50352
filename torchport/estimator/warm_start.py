"""Starting a new run from another's weights and masks, but not its step or optimizer."""

import warnings
from collections.abc import Sequence
from typing import Any

from torchport.runtime import StepModule
from torchport.runtime.checkpointing.files import is_native, read_checkpoint
from torchport_compat.errors import CheckpointError, TorchportWarning
from torchport_compat.files import StrPath


def warm_start(
    module: StepModule, path: StrPath, batch: Any, *, scope: str | None = None, **options: Any
) -> None:
    """Load what fits from either kind of checkpoint.

    Args:
        module: The module to load into.
        path: The checkpoint or its folder.
        batch: Shows a TensorFlow checkpoint the order of the layers and of a flatten.
        scope: The variable scope, or for a native checkpoint the submodule, to take. The rest
            keep their first values. Without one, a weight that is left so gives a warning.
        **options: For `load_tf_checkpoint`.
    """
    scope = scope.rstrip("/.") if scope else None
    if is_native(path):
        loaded, carried = _load_native(module, path, scope)
    else:
        options = {"strict": False, **options, "optimizer": None, "scope": scope}
        report = module.import_tf_checkpoint(path, batch, **options)
        carried = report.carried()
        loaded = [*(match.parameter for match in report.matches), *report.constants]
        if scope and (report.unused or report.mismatched):
            _warn(f"Some variables under {scope!r} in {path} fit nothing in the network:\n{report}")
    module.global_step, module.tf_import = 0, {**carried, "global_step": 0}
    left = [name for name, _ in module.get_network().named_parameters() if name not in loaded]
    if not loaded:
        under = f" under {scope!r}" if scope else ""
        raise CheckpointError(
            f"Nothing{under} in {path} fits the network. Check the scope and path."
        )
    if left and not scope:
        _warn(f"{path} has nothing that fits {_some(left)}, which keep their first values.")


def _load_native(
    module: StepModule, path: StrPath, scope: str | None
) -> tuple[list[str], dict[str, Any]]:
    checkpoint, network = read_checkpoint(path), module.get_network()
    own = network.state_dict()
    saved = checkpoint["state_dict"]
    if all(name.startswith("model.") for name in saved) and not saved.keys() <= own.keys():
        saved = {name.removeprefix("model."): value for name, value in saved.items()}
    if scope:
        saved = {name: v for name, v in saved.items() if f"{name}.".startswith(f"{scope}.")}
    fitting = {name: v for name, v in saved.items() if name in own and v.shape == own[name].shape}
    if scope and (misfits := [name for name in saved if name not in fitting]):
        _warn(f"{_some(misfits)} in {path} fit nothing in the network, and are left out.")
    network.load_state_dict(fitting, strict=False)
    recipe = checkpoint.get("callbacks", {}).get("RecipeCallback", {})
    origin = recipe.get("origin") or checkpoint.get("torchport", {}).get("tf_import") or {}
    masks = recipe.get("masks") or origin.get("masks", {})
    return list(fitting), {
        "names": origin.get("names", {}),
        "transforms": {n: t for n, t in origin.get("transforms", {}).items() if n in fitting},
        "masks": {name: mask for name, mask in masks.items() if name in fitting},
        "unmasked": {},
    }


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _warn(message: str) -> None:
    warnings.warn(message, TorchportWarning, stacklevel=3)
