"""From the originals' settings to a `RunConfig`."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from torchport.runtime import RunConfig
from torchport_compat.documents import read_settings
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath

RunSettings = RunConfig | Mapping[str, Any] | StrPath | None

# The keys of tensorlib's env_cfg.toml, and its values for those that a file leaves out.
_ENVIRONMENT = {
    "random_seed": 666,
    "CUDA_VISIBLE_DEVICES": "0",
    "intra_op_parallelism_threads": 2,
    "inter_op_parallelism_threads": 8,
}
# torch takes GPU memory as it needs it, and a DataLoader has its own workers.
_WITHOUT_EFFECT = {
    "per_process_gpu_memory_fraction",
    "allow_growth",
    "num_parallel_calls",
    "prefetch_size",
}


def towers_config(n_gpus: int, settings: RunSettings) -> RunConfig:
    """A BaseModel's run: a process for each tower, on a GPU if the machine has any."""
    if isinstance(settings, RunConfig):
        config = settings
    else:
        accelerator = "gpu" if n_gpus and torch.cuda.is_available() else "cpu"
        config = RunConfig.load({"accelerator": accelerator, **_read(settings)})
    if n_gpus > 1 and config.devices == 1:
        return config.replace(devices=n_gpus)
    devices = len(config.devices) if isinstance(config.devices, list) else config.devices
    if n_gpus > 1 and devices != n_gpus:
        raise ConfigError(f"n_gpus is {n_gpus}, but run_config has devices={config.devices!r}.")
    return config


def session_config(settings: RunSettings) -> RunConfig:
    """A Model's run, from a RunConfig's settings or from tensorlib's."""
    if isinstance(settings, RunConfig):
        return settings
    given = _read(settings)
    is_old = bool(given.keys() & {"ENV", *_ENVIRONMENT, *_WITHOUT_EFFECT})
    given = {**_ENVIRONMENT, **given.pop("ENV", {}), **given}
    old = {key: given.pop(key) for key in _ENVIRONMENT}
    defaults: dict[str, Any] = {"seed": old["random_seed"]}
    if is_old:  # to TensorFlow, 0 threads meant that it chooses
        defaults["threads"] = old["intra_op_parallelism_threads"] or None
        defaults["inter_op_threads"] = old["inter_op_parallelism_threads"] or None
    gpus = _gpu_indices(old["CUDA_VISIBLE_DEVICES"])
    if gpus and torch.cuda.is_available() and "accelerator" not in given:
        defaults |= {"accelerator": "gpu", "devices": gpus}
    return RunConfig.load(defaults | {k: v for k, v in given.items() if k not in _WITHOUT_EFFECT})


def _read(settings: Mapping[str, Any] | StrPath | None) -> dict[str, Any]:
    if isinstance(settings, str | os.PathLike):
        return read_settings(settings)
    if not isinstance(settings, Mapping | None):
        raise ConfigError(f"Settings are a RunConfig, a dictionary or a file, not {settings!r}.")
    return dict(settings or {})


def _gpu_indices(visible: object) -> list[int]:
    try:
        indices = [int(part) for part in str(visible).split(",") if part.strip()]
    except ValueError:
        raise ConfigError(f"CUDA_VISIBLE_DEVICES must be like '0,1', not {visible!r}.") from None
    return [index for index in indices if index >= 0]
