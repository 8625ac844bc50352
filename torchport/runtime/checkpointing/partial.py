"""Loading the part of a checkpoint that fits a module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchport.quantization.layers import quantizer_keys, restore_quantizers
from torchport.runtime.checkpointing.module_state import weights_in
from torchport_compat.errors import CheckpointError
from torchport_compat.printing import listed

if TYPE_CHECKING:
    from torchport.migrate import LoadReport

_NETWORK_PREFIXES = ("", "model.")  # front ends keep the user's network as `model`


@dataclass(frozen=True)
class RestoreReport:
    """What a load did. The first three lists hold names from the model's `state_dict`.

    Attributes:
        found: Loaded.
        missing: Not in the checkpoint, and left as they were.
        mismatched: Of another shape in the checkpoint, and left as they were.
        unused: The checkpoint's weights that the model has no place for.
        global_step: The model's step after loading.

    Example:
        >>> RestoreReport(found=["weight"], missing=["bias"], mismatched=[], unused=[]).missing
        ['bias']
    """

    found: list[str]
    missing: list[str]
    mismatched: list[str]
    unused: list[str]
    global_step: int = 0

    def __str__(self) -> str:
        lists = {"found": self.found, **_misfits(self)}
        lines = [f"  {title}: {', '.join(names)}" for title, names in lists.items() if names]
        return "\n".join([f"Restored step {self.global_step}", *lines])


def compare_weights(module: nn.Module, saved: Mapping[str, Any]) -> RestoreReport:
    """What `load_partial` would load from the state dictionary `saved`."""
    own, saved = weights_in(module.state_dict(), module), weights_in(saved, module)
    fits = {name: _fits(own[name], saved[name]) for name in own if name in saved}
    return RestoreReport(
        found=[name for name in fits if fits[name]],
        missing=[name for name in own if name not in saved],
        mismatched=[name for name in fits if not fits[name]],
        unused=[name for name in saved if name not in own],
    )


def load_partial(
    module: nn.Module,
    saved: Mapping[str, Any],
    source: object,
    *,
    scope: str | None = None,
    strict: bool = False,
) -> RestoreReport:
    """Load the weights that fit, by name and shape. A network also loads from its front end's.

    Args:
        module: The module to load into.
        saved: A state dictionary.
        source: Where that is from, for messages.
        scope: Load only the submodule of this name.
        strict: Require all of `module`'s weights and no others. They may be under any prefix.

    Raises:
        CheckpointError: Nothing fits, or with `strict` something does not.

    Example:
        >>> saved = {"model.weight": torch.ones(1, 2), "model.bias": torch.ones(5)}
        >>> print(load_partial(nn.Linear(2, 1), saved, "the example"))
        Restored step 0
          found: weight
          of another shape: bias
    """
    saved = under_prefix(saved, _find_prefix(module, saved, source, anywhere=strict))
    if scope:
        saved = {name: v for name, v in saved.items() if f"{name}.".startswith(f"{scope}.")}
    restore_quantizers(module, saved)
    report = compare_weights(module, saved)
    if not strict:
        if not report.found and (report.missing or report.mismatched):
            raise nothing_fits(source, scope)
        module.load_state_dict({name: saved[name] for name in report.found}, strict=False)
        return report
    try:
        module.load_state_dict(saved)  # which has the last word, since layers may rename keys
    except RuntimeError as error:
        faults = [f"{title}: {listed(names)}" for title, names in _misfits(report).items() if names]
        raise CheckpointError(
            f"{source} does not fit this module ({'; '.join(faults) or error}). Use the module "
            "that wrote it."
        ) from error
    return report


def tf_restore_report(report: "LoadReport", global_step: int = 0) -> RestoreReport:
    """The same report, of a load from TensorFlow."""
    found = [*(each.parameter for each in report.matches), *report.constants]
    mismatched = [each.parameter for each in report.mismatched]
    return RestoreReport(
        list(dict.fromkeys(found)),
        report.missing,
        list(dict.fromkeys(mismatched)),
        report.unused,
        global_step,
    )


def nothing_fits(source: object, scope: str | None = None) -> CheckpointError:
    under, also = (f" under {scope!r}", " and the scope") if scope else ("", "")
    return CheckpointError(f"Nothing{under} in {source} fits this model. Check the path{also}.")


def under_prefix(saved: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The state dictionary of one submodule."""
    return {name.removeprefix(prefix): v for name, v in saved.items() if name.startswith(prefix)}


def match_slots(
    saved_slots: Mapping[int, Any], saved_names: Sequence[str], names: Sequence[str], skip: set[str]
) -> dict[int, Any]:
    """Renumber an optimizer's saved `state`, for one whose parameters are `names`."""
    slots = {name: saved_slots[i] for i, name in enumerate(saved_names) if i in saved_slots}
    return {i: slots[name] for i, name in enumerate(names) if name in slots and name not in skip}


def _find_prefix(
    module: nn.Module, saved: Mapping[str, Any], source: object, *, anywhere: bool
) -> str:
    own = module.state_dict()
    rounding = set(quantizer_keys(own))
    names = [name for name in own if name not in rounding]

    def matches(prefix: str) -> int:
        return sum(prefix + name in saved for name in names)

    usual = max(_NETWORK_PREFIXES, key=matches)
    if not anywhere or matches(usual) == len(names):
        return usual
    ends = [key.removesuffix(names[0]) for key in saved if key.endswith(f".{names[0]}")]
    whole = [prefix for prefix in ends if matches(prefix) == len(names)]
    if len(whole) > 1:
        raise CheckpointError(
            f"{source} holds several networks like this one, under {whole}. Load it into the "
            "whole module that wrote it."
        )
    return whole[0] if whole else usual


def _misfits(report: RestoreReport) -> dict[str, list[str]]:
    return {
        "missing": report.missing,
        "of another shape": report.mismatched,
        "unused": report.unused,
    }


def _fits(own: object, saved: object) -> bool:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return True
    return isinstance(saved, Tensor) and own.shape == saved.shape
