"""Saving under a prefix, and loading whatever part of a checkpoint fits."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchport.runtime import StepModule
from torchport.runtime.checkpointing.files import (
    PREFIX,
    Checkpoint,
    checkpoint_path,
    is_native,
    read_checkpoint,
    read_newest,
)
from torchport.runtime.checkpointing.module_state import load_snapshot, weights_in
from torchport_compat.errors import CheckpointError, ConfigError
from torchport_compat.files import StrPath

_NATIVE_NAME = re.compile(r"(.+)-\d+\.ckpt")
_TENSORFLOW_STYLE_NAME = re.compile(r"(.+?)(?:\.ckpt)?-(\d+)")


@dataclass(frozen=True)
class RestoreReport:
    """What `load` did. The first three lists hold names from the model's `state_dict`.

    Attributes:
        found: Loaded.
        missing: Not in the checkpoint, and left as they were.
        mismatched: Of another shape in the checkpoint, and left as they were.
        unused: The checkpoint's weights that the model has no place for.
        global_step: The model's step after loading.
    """

    found: list[str]
    missing: list[str]
    mismatched: list[str]
    unused: list[str]
    global_step: int

    def __str__(self) -> str:
        lists = {
            "found": self.found,
            "missing": self.missing,
            "of another shape": self.mismatched,
            "unused": self.unused,
        }
        lines = [f"  {title}: {', '.join(names)}" for title, names in lists.items() if names]
        return "\n".join([f"Restored step {self.global_step}", *lines])


def split_prefix(path: StrPath) -> tuple[Path, str]:
    """The folder and the start of the file names for a `tf.train.Saver`'s prefix, or a folder."""
    target = Path(path)
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        return target, PREFIX
    return target.parent, target.name.removesuffix(".ckpt")


def restore(
    module: StepModule, path: StrPath, batch: Any, *, flexible: bool, **tf_options: Any
) -> RestoreReport:
    """Load a native or a TensorFlow checkpoint: weights, optimizer state and step."""
    module.ensure_built(lambda: batch)
    checkpoint = _read_native(path)
    if checkpoint is None:
        return _restore_tensorflow(module, path, batch, strict=not flexible, **tf_options)
    if tf_options:
        raise ConfigError(f"{', '.join(tf_options)} is for TensorFlow checkpoints; {path} is not.")
    stored = checkpoint["state_dict"]
    own, saved = weights_in(module.state_dict(), module), weights_in(stored, module)
    found = [name for name in own if name in saved and _fits(own[name], saved[name])]
    missing = [name for name in own if name not in saved]
    mismatched = [name for name in own if name in saved and name not in found]
    unused = [name for name in saved if name not in own]
    if flexible and (missing or mismatched or unused):
        if own and not found:
            raise CheckpointError(f"Nothing in {path} fits this model. Is it another model's?")
        stored.update({name: own[name] for name in missing + mismatched})
        for name in unused:
            del stored[name]
        _keep_state_of(set(found), module, checkpoint)
    load_snapshot(module, checkpoint, path)
    return RestoreReport(found, missing, mismatched, unused, module.global_step)


def _restore_tensorflow(
    module: StepModule, path: StrPath, batch: Any, **options: Any
) -> RestoreReport:
    report = module.import_tf_checkpoint(path, batch, **options)
    return RestoreReport(
        found=list(
            dict.fromkeys([*(each.parameter for each in report.matches), *report.constants])
        ),
        missing=report.missing,
        mismatched=list(dict.fromkeys(each.parameter for each in report.mismatched)),
        unused=report.unused,
        global_step=module.global_step,
    )


def _read_native(path: StrPath) -> Checkpoint | None:
    """The native checkpoint that a file, a folder or a prefix means, if there is one."""
    target = Path(path)
    if target.is_dir():
        files = [f for f in target.iterdir() if _NATIVE_NAME.fullmatch(f.name) and is_native(f)]
        if not files:
            return None
        latest = max(files, key=lambda file: file.stat().st_mtime_ns)
        folder, prefix = target, latest.name.rpartition("-")[0]
    elif target.exists() or Path(f"{target}.index").exists():
        return read_checkpoint(target) if is_native(target) else None
    else:
        folder, prefix = split_prefix(target)
        if numbered := _TENSORFLOW_STYLE_NAME.fullmatch(target.name):
            file = checkpoint_path(folder, int(numbered[2]), numbered[1])
            if file.exists():
                return read_checkpoint(file)
    newest = read_newest(folder, prefix)
    return newest[1] if newest else None


def _fits(own: object, saved: object) -> bool:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return True
    return isinstance(saved, Tensor) and own.shape == saved.shape


def _keep_state_of(names: set[str], module: StepModule, checkpoint: Checkpoint) -> None:
    """Cut the optimizer's state and TensorFlow's masks down to the weights that are loaded."""
    slots = {
        name: state["state"][index]
        for state in checkpoint.get("optimizer_states") or []
        for group in state["param_groups"]
        for name, index in zip(group.get("param_names", ()), group["params"], strict=False)
        if name in names and index in state["state"]
    }
    checkpoint["optimizer_states"] = [o.state_dict() for o in module.named_optimizers.values()]
    for state in checkpoint["optimizer_states"]:
        state["state"] = {
            index: slots[name]
            for group in state["param_groups"]
            for name, index in zip(group.get("param_names", ()), group["params"], strict=False)
            if name in slots
        }
    carried = checkpoint.get("torchport", {}).get("tf_import") or {}
    for key in carried.keys() & {"masks", "unmasked"}:
        carried[key] = {name: value for name, value in carried[key].items() if name in names}
