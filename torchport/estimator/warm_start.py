"""Starting a new run from another's weights and masks, but not its step or optimizer."""

import warnings
from typing import Any

from torchport.runtime import StepModule
from torchport.runtime.checkpointing.files import is_native, read_checkpoint
from torchport.runtime.checkpointing.partial import load_partial, nothing_fits, tf_restore_report
from torchport.sparsity.state import STATE_KEY
from torchport_compat.errors import TorchportWarning
from torchport_compat.files import StrPath
from torchport_compat.printing import listed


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
        checkpoint = read_checkpoint(path)
        report = load_partial(module.get_network(), checkpoint["state_dict"], path, scope=scope)
        carried = _carried_by(checkpoint, set(report.found))
    else:
        options = {"strict": False, **options, "optimizer": None, "scope": scope}
        loaded = module.import_tf_checkpoint(path, batch, **options)
        report, carried = tf_restore_report(loaded), loaded.carried()
    module.global_step, module.tf_import = 0, {**carried, "global_step": 0}
    if not report.found:
        raise nothing_fits(path, scope)
    left = [name for name, _ in module.get_network().named_parameters() if name not in report.found]
    if scope and (misfits := report.mismatched + report.unused):
        _warn(f"{listed(misfits, 8)} under {scope!r} in {path} fit nothing in the network.")
    elif left and not scope:
        _warn(f"{path} has nothing that fits {listed(left, 8)}, which keep their initial values.")


def _carried_by(checkpoint: dict[str, Any], loaded: set[str]) -> dict[str, Any]:
    """The TensorFlow names and the masks of the weights that were loaded."""
    recipe = checkpoint.get("callbacks", {}).get(STATE_KEY, {})
    origin = recipe.get("origin") or checkpoint.get("torchport", {}).get("tf_import") or {}
    masks = recipe.get("masks") or origin.get("masks", {})
    return {
        "names": origin.get("names", {}),
        "transforms": {n: t for n, t in origin.get("transforms", {}).items() if n in loaded},
        "masks": {name: mask for name, mask in masks.items() if name in loaded},
        "unmasked": {},
    }


def _warn(message: str) -> None:
    warnings.warn(message, TorchportWarning, stacklevel=3)
