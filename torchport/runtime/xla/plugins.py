"""Lightning's XLA accelerator and strategies, made to run on XLA's CPU runtime and with SPMD."""

import os
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import accelerators
from lightning.pytorch.plugins import XLAPrecision
from lightning.pytorch.strategies import SingleDeviceXLAStrategy, XLAStrategy
from torch import Tensor

from torchport._tpu import count_chips
from torchport.data.batches import count_examples
from torchport.runtime.config import RunConfig
from torchport.runtime.xla import devices as xla
from torchport_compat.checks import optional_count
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.trees import map_arrays

T = TypeVar("T")

Devices = int | str | list[int]


class XLAAccelerator(accelerators.XLAAccelerator):
    """Lightning's XLA accelerator on a TPU, and XLA's CPU runtime on a machine that has none.

    Example:
        >>> Trainer(accelerator=XLAAccelerator()).fit(module, loader)  # doctest: +SKIP
    """

    def __init__(self) -> None:
        xla.require_xla()
        super().__init__()
        self._had_threads = True

    def setup_device(self, device: torch.device) -> None:
        # Autograd makes its devices' threads at the process's first backward pass. If that came
        # before XLA started there is none for XLA, and only the calling thread can do the work.
        self._had_threads = torch.autograd.is_multithreading_enabled()
        torch.autograd.set_multithreading_enabled(False)

    def teardown(self) -> None:
        torch.autograd.set_multithreading_enabled(self._had_threads)

    @staticmethod
    def is_available() -> bool:  # type: ignore[override]
        return xla.is_installed()

    @staticmethod
    def auto_device_count() -> int:  # type: ignore[override]
        return accelerators.XLAAccelerator.auto_device_count() if xla.uses_tpu() else 1

    @staticmethod
    def parse_devices(devices: Devices) -> int | list[int]:
        if xla.uses_tpu():
            return accelerators.XLAAccelerator.parse_devices(devices)
        if devices not in (1, "1", [0]):
            raise ConfigError(
                f"XLA's CPU runtime cannot run a process for each of devices={devices!r}. Leave "
                "devices out, and pass strategy=torchport.runtime.SPMDStrategy(2)."
            )
        return 1

    @staticmethod
    def get_parallel_devices(devices: int | list[int]) -> list[torch.device]:
        if xla.uses_tpu():
            return accelerators.XLAAccelerator.get_parallel_devices(devices)
        if os.environ.get("CPU_NUM_DEVICES", "1") != "1" and not xla.has_started():
            xla.start_spmd(None)  # now or never, and a later run may want all the devices
        return [torch.device("xla", 0)]


class SPMDStrategy(SingleDeviceXLAStrategy):
    """Data parallelism in one process: XLA splits each batch among the devices.

    The results are those of one device on the whole batch, batch norm included. A batch that does
    not divide evenly is computed whole on every device.

    Args:
        devices: How many devices to make on the CPU runtime. By default, all that there are.

    Example:
        >>> strategy = SPMDStrategy(2)  # doctest: +SKIP
        >>> Trainer(accelerator=XLAAccelerator(), strategy=strategy)  # doctest: +SKIP
    """

    def __init__(self, devices: int | None = None) -> None:
        self.shards = xla.start_spmd(optional_count("devices", devices))
        super().__init__(torch.device("xla", 0))

    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        from torch_xla.distributed import spmd

        batch = super().batch_to_device(batch, device, dataloader_idx)
        examples = count_examples(batch)
        mesh = spmd.Mesh(np.arange(self.shards), (self.shards,), ("data",))

        def split(array: Any) -> None:
            if isinstance(array, Tensor) and array.ndim and len(array) == examples:
                spmd.mark_sharding(array, mesh, ("data", *[None] * (array.ndim - 1)))

        if examples % self.shards == 0:
            map_arrays(split, batch)
        return batch


class ReplicaStrategy(XLAStrategy):
    """Lightning's XLA strategy, in one of the processes that `processes.py` has started."""

    is_inside_replica = False

    def __init__(self) -> None:
        super().__init__(sync_module_states=False)
        self._launched = True

    def model_to_device(self) -> None:
        super().model_to_device()
        assert self.model is not None
        xla.copy_from_first_replica([*self.model.parameters(), *self.model.buffers()])

    def _configure_launcher(self) -> None:
        self._launcher = None

    def setup_distributed(self) -> None:
        """Nothing is left to do: each process joins the others as it starts."""

    def process_dataloader(self, dataloader: object) -> Any:
        return dataloader  # Lightning's wrapper reads ahead, past the place that checkpoints store

    def broadcast(self, obj: T, src: int = 0) -> T:
        return xla.gather_replicas(obj)[src]  # Lightning's loads weights only, and refuses a Path

    def teardown(self) -> None:
        super().teardown()
        self._launched = True


class _MixedPrecision(XLAPrecision):
    def __init__(self) -> None:
        super().__init__()
        self.precision = "bf16-mixed"

    def forward_context(self) -> AbstractContextManager[Any]:
        return torch.autocast("xla", dtype=torch.bfloat16)


def wants_xla(config: RunConfig) -> bool:
    if config.accelerator in ("auto", "tpu"):
        return xla.is_installed() and xla.uses_tpu()
    return config.accelerator == "xla" or isinstance(
        config.accelerator, accelerators.XLAAccelerator
    )


def count_devices(config: RunConfig) -> int:
    """How many of this machine's XLA devices the run uses."""
    if config.devices in ("auto", "-1"):
        return XLAAccelerator.auto_device_count()
    if isinstance(config.devices, list):
        return len(config.devices)
    if not str(config.devices).isdecimal():
        raise ConfigError(f"On XLA, devices is a number or 'auto', not {config.devices!r}.")
    return int(config.devices)


def needs_processes(config: RunConfig) -> bool:
    """Whether a call has yet to start one process for each chip of a TPU."""
    if ReplicaStrategy.is_inside_replica or not (wants_xla(config) and xla.uses_tpu()):
        return False
    xla.require_xla()
    # A chip before v4 has two cores, whose threads would share one module and one random state.
    is_core_per_chip = XLAAccelerator.auto_device_count() == count_chips()
    is_free = config.trainer_options.get("strategy", "auto") in ("auto", "xla")
    return is_free and is_core_per_chip and count_devices(config) > 1


def xla_options(config: RunConfig) -> dict[str, Any]:
    """The Trainer's arguments that put a run on XLA."""
    xla.require_xla()
    options: dict[str, Any] = {"accelerator": XLAAccelerator(), **_precision_options(config)}
    strategy = config.trainer_options.get("strategy", "auto")
    if strategy not in ("auto", "xla", "spmd"):
        raise ConfigError(f"On XLA, strategy is 'auto' or 'spmd', not {strategy!r}.")
    if ReplicaStrategy.is_inside_replica:
        if config.sync_batchnorm:
            raise ConfigError("On a TPU, sync_batchnorm needs RunConfig(strategy='spmd').")
        return options | {"strategy": ReplicaStrategy()}
    if config.num_nodes > 1:
        raise ConfigError("On XLA, num_nodes above 1 needs all the chips of a TPU v4 or later.")
    if (devices := count_devices(config)) > 1:
        return options | {"strategy": SPMDStrategy(devices), "devices": 1}
    return options | {"strategy": "auto"}


def _precision_options(config: RunConfig) -> dict[str, Any]:
    if str(config.precision) in ("32", "32-true"):
        return {}
    if config.precision != "bf16-mixed":
        # Lightning's half precisions on XLA set a variable that holds for the rest of the process.
        raise ConfigError(
            f"On XLA, precision is '32-true' or 'bf16-mixed', not {config.precision!r}."
        )
    own = config.trainer_options.get("plugins") or []
    plugins = [*(own if isinstance(own, list | tuple) else [own]), _MixedPrecision()]
    return {"precision": None, "plugins": plugins}
