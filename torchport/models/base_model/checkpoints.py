"""Saving under a prefix, and loading whatever part of a checkpoint fits."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchport.runtime import StepModule
from torchport.runtime.checkpointing.files import (
    PREFIX,
    checkpoint_path,
    is_native,
    read_checkpoint,
    read_newest,
)
from torchport.runtime.checkpointing.module_state import load_snapshot
from torchport.runtime.checkpointing.partial import (
    RestoreReport,
    compare_weights,
    load_partial,
    match_slots,
    tf_restore_report,
)
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path, model_path, with_ending

_NATIVE_NAME = re.compile(r"(.+)-\d+\.ckpt")
_TENSORFLOW_STYLE_NAME = re.compile(r"(.+?)(?:\.ckpt)?-(\d+)")


def split_prefix(path: StrPath) -> tuple[Path, str]:
    """The folder and the start of the file names for a `tf.train.Saver`'s prefix, or a folder."""
    target = as_path(path)
    if target.is_dir() or str(path).endswith(("/", os.sep)):
        return target, PREFIX
    return target.parent, target.name.removesuffix(".ckpt")


def restore(
    module: StepModule, path: StrPath, batch: Any, *, flexible: bool, **tf_options: Any
) -> RestoreReport:
    """Load a native or a TensorFlow checkpoint: weights, optimizer state and step."""
    module.ensure_built(lambda: batch)
    checkpoint = _read_native(path)
    if checkpoint is None:
        loaded = module.import_tf_checkpoint(path, batch, strict=not flexible, **tf_options)
        return tf_restore_report(loaded, module.global_step)
    if tf_options:
        raise ConfigError(f"{', '.join(tf_options)} is for TensorFlow checkpoints; {path} is not.")
    report = compare_weights(module, checkpoint["state_dict"])
    if flexible and (report.missing or report.mismatched or report.unused):
        report = load_partial(module, checkpoint["state_dict"], path)
        checkpoint["state_dict"] = module.state_dict()
        _drop_state_of({*report.missing, *report.mismatched, *report.unused}, module, checkpoint)
    load_snapshot(module, checkpoint, path)
    return replace(report, global_step=module.global_step)


def _read_native(path: StrPath) -> dict[str, Any] | None:
    """The native checkpoint that a file, a folder or a prefix means, if there is one."""
    target = model_path(path)
    if target.is_dir():
        files = [f for f in target.iterdir() if _NATIVE_NAME.fullmatch(f.name) and is_native(f)]
        if not files:
            return None
        latest = max(files, key=lambda file: file.stat().st_mtime_ns)
        folder, prefix = target, latest.name.rpartition("-")[0]
    elif target.exists() or with_ending(target, ".index").exists():
        return read_checkpoint(target) if is_native(target) else None
    else:
        folder, prefix = split_prefix(target)
        if numbered := _TENSORFLOW_STYLE_NAME.fullmatch(target.name):
            file = checkpoint_path(folder, int(numbered[2]), numbered[1])
            if file.exists():
                return read_checkpoint(file)
    newest = read_newest(folder, prefix)
    return newest[1] if newest else None


def _drop_state_of(names: set[str], module: StepModule, checkpoint: dict[str, Any]) -> None:
    """Cut the optimizer's state and TensorFlow's masks down to the weights that are loaded."""
    saved_states = checkpoint.get("optimizer_states") or []
    checkpoint["optimizer_states"] = [o.state_dict() for o in module.named_optimizers.values()]
    for state in checkpoint["optimizer_states"]:
        state["state"] = {}
        for saved in saved_states:
            state["state"] |= match_slots(saved["state"], _names(saved), _names(state), names)
    carried = checkpoint.get("torchport", {}).get("tf_import") or {}
    for key in carried.keys() & {"masks", "unmasked"}:
        carried[key] = {name: value for name, value in carried[key].items() if name not in names}


def _names(optimizer_state: dict[str, Any]) -> list[str]:
    return [n for group in optimizer_state["param_groups"] for n in group.get("param_names", ())]
