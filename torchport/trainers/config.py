"""The keys of an edflow config that the trainers read, and the schedules that they define."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from torchport import optim
from torchport.optim.settings import check_setting
from torchport_compat.checks import optional_count
from torchport_compat.errors import ConfigError


@dataclass(frozen=True)
class EdflowSettings:
    """Checked values under edflow's names. A config's other keys belong to its model and data."""

    lr: float
    lr_end: float
    lr_decay_begin: float
    lr_decay_end: float | None
    num_steps: int | None
    num_epochs: float | None
    optimizer: str
    optimizer_params: dict[str, Any]
    start_log_freq: int
    log_freq: int
    log_images_to_tensorboard: bool
    ckpt_freq: int | None
    ckpt_keep: int | None

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        def amount(key: str, default: Any = None, *, positive: bool = False) -> Any:
            value = as_number(config.get(key))
            return default if value is None else check_setting(key, value, positive=positive)

        def whole(key: str, least: int = 1) -> int | None:
            return optional_count(key, as_number(config.get(key)), least)

        if (lr := amount("lr")) is None:
            raise ConfigError("The config has no learning rate. Add one, such as `lr: 0.001`.")
        to_tensorboard = config.get("log_images_to_tensorboard") or False
        if to_tensorboard not in (True, False):
            raise ConfigError(
                f"log_images_to_tensorboard must be true or false, not {to_tensorboard!r}."
            )
        optimizer = config.get("optimizer") or "AdamOptimizer"
        settings = cls(
            lr=lr,
            lr_end=amount("lr_end", lr),
            lr_decay_begin=amount("lr_decay_begin", 0),
            lr_decay_end=amount("lr_decay_end"),
            num_steps=whole("num_steps", 0),
            num_epochs=amount("num_epochs", positive=True),
            optimizer=optimizer,
            optimizer_params=_optimizer_params(optimizer, config),
            start_log_freq=whole("start_log_freq") or 1,
            log_freq=whole("log_freq") or 1000,
            log_images_to_tensorboard=bool(to_tensorboard),
            ckpt_freq=whole("ckpt_freq"),
            ckpt_keep=whole("ckpt_keep", 0),
        )
        settings.make_optimizer([nn.Parameter(torch.zeros(1, 1))])  # to check its arguments now
        return settings

    def make_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        return optim.create(
            self.optimizer, parameters, learning_rate=self.lr, **self.optimizer_params
        )

    def rate_at(self, step: int, num_steps: int | None) -> float:
        """The straight line from `lr` to `lr_end`, held between the two."""
        if self.lr_end == self.lr:
            return self.lr
        begin = self.lr_decay_begin
        end = num_steps if self.lr_decay_end is None else self.lr_decay_end
        if end is None:
            raise ConfigError(
                "lr_end needs a step at which to reach it. Give lr_decay_end or num_steps."
            )
        done = float(step >= end) if end == begin else (step - begin) / (end - begin)
        return self.lr + (self.lr_end - self.lr) * min(max(done, 0.0), 1.0)

    def logs_at(self, step: int) -> bool:
        """Whether the step is one of 0, 2, 4, 8 ... 512, 1000, 2000, for the default settings."""
        if step == 0 or step >= self.log_freq:
            return step % self.log_freq == 0
        multiple, rest = divmod(step, self.start_log_freq)
        return not rest and multiple > 1 and multiple.bit_count() == 1


def _optimizer_params(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    def given(key: str, default: float) -> Any:
        return default if config.get(key) is None else as_number(config[key])

    kind = optim.optimizer_class(name)
    betas = given("beta1", 0.5), given("beta2", 0.9)
    params: dict[str, Any] = {}
    if kind is optim.AdamOptimizer:
        params = {"beta1": betas[0], "beta2": betas[1]}
    elif kind is optim.MomentumOptimizer:
        params = {"momentum": given("momentum", 0.9)}
    elif "betas" in inspect.signature(kind).parameters:
        params = {"betas": betas}

    extra = config.get("optimizer_params") or {}
    if not isinstance(extra, Mapping) or extra.keys() & {"lr", "learning_rate"}:
        raise ConfigError(
            "optimizer_params must map the optimizer's arguments to values, and leave the rate "
            f"to `lr`. It is {extra!r}."
        )
    return params | {key: as_number(value) for key, value in extra.items()}


def as_number(value: Any) -> Any:
    """PyYAML leaves `1e-4` as text, so a config that the user has loaded may hold such values."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
