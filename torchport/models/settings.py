"""From the originals' settings to a `RunConfig` and an optimizer."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchport import optim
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
_KERAS_RATES: dict[type, float] = {torch.optim.SGD: 0.01, optim.GradientDescentOptimizer: 0.01}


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


class OptimizerChoice:
    """What `compile` was told about the optimizer, checked now and made when it is needed."""

    def __init__(self, optimizer: object, arguments: Mapping[str, Any]) -> None:
        if isinstance(optimizer, type) and _is_named(optimizer):
            optimizer = optimizer.__name__
        self._optimizer, self._arguments = optimizer, dict(arguments)
        if isinstance(optimizer, str):
            if not arguments.keys() & {"learning_rate", "lr"}:
                rate = _KERAS_RATES.get(optim.optimizer_class(optimizer), 0.001)
                self._arguments["learning_rate"] = rate
            optim.create(optimizer, [nn.Parameter(torch.zeros(1))], **self._arguments)
        elif not (optimizer is None or isinstance(optimizer, Optimizer) or callable(optimizer)):
            raise ConfigError(
                "optimizer must be a name, an Optimizer, or a function from parameters to one, "
                f"not {optimizer!r}."
            )
        elif arguments and not callable(optimizer):
            raise ConfigError(f"{', '.join(arguments)} needs an optimizer that is given by name.")

    @property
    def is_given(self) -> bool:
        return self._optimizer is not None

    def make(self, module: nn.Module) -> Optimizer:
        optimizer: str | Optimizer | Callable[..., Optimizer] = self._optimizer  # type: ignore[assignment]
        if isinstance(optimizer, str):
            return optim.create(optimizer, module.parameters(), **self._arguments)
        if not isinstance(optimizer, Optimizer):
            return optimizer(module.parameters(), **self._arguments)
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if held.isdisjoint(module.parameters()):
            raise ConfigError(
                "The optimizer holds none of this model's parameters. Make one that does."
            )
        return optimizer


def _is_named(kind: type) -> bool:
    """Whether `optim.create` knows this class, and so takes its rate under either name."""
    return kind in (getattr(torch.optim, kind.__name__, None), getattr(optim, kind.__name__, None))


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
