"""From a RunConfig to a `lightning.Trainer` that runs quietly."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import (
    Checkpoint,
    DeviceStatsMonitor,
    LearningRateMonitor,
    ModelSummary,
    ProgressBar,
)
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from torchport.runtime.allocator import keep_freed_memory
from torchport.runtime.config import RunConfig
from torchport.runtime.distributed.fork_launcher import can_fork, forked_ranks
from torchport.runtime.event_files import EventLogger
from torchport.runtime.xla.devices import restore_gru
from torchport.runtime.xla.plugins import needs_processes, wants_xla, xla_options
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.signals import handlers_restorer
from torchport_compat.torch_utils.rng import preserve_rng
from torchport_compat.torch_utils.torch_internals import undo_compile

# These follow from how the runtime drives Lightning, so a user could do nothing about them.
_NOISE = [
    r"Found \d+ module\(s\) in eval mode",
    "(GPU|TPU) available but not used",
    r".*isinstance\(treespec, LeafSpec\)",
    "The number of training batches",
    r"Use torch_xla\.\w+ instead",
    "Using `DistributedSampler` with the dataloaders",
    r"The ``compute`` method of metric .* was called before the ``update``",  # a rank with no batch
]


@contextmanager
def running_trainer(
    config: RunConfig, callbacks: Sequence[Callback], root: Path | None = None
) -> Iterator[Trainer]:
    """A Trainer for one call. On a CPU with several devices, every rank runs the block."""
    with ExitStack() as stack:
        stack.enter_context(quiet_lightning())
        stack.enter_context(_threads(config))
        if config.keep_freed_memory:
            keep_freed_memory()
        options: dict[str, Any] = {"default_root_dir": root and str(root)}
        if _forks(config):
            assert isinstance(config.devices, int)
            stack.enter_context(forked_ranks(config.devices, config.threads))
            options["strategy"] = DDPStrategy(cluster_environment=LightningEnvironment())
            rank_zero_only.rank = dist.get_rank()  # type: ignore[attr-defined]
        try:
            trainer = make_trainer(config, callbacks, **options)
            with preserve_rng(trainer.strategy.root_device):
                yield trainer
        except SystemExit as stop:  # Lightning turns Ctrl-C into this
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise


def make_trainer(config: RunConfig, callbacks: Sequence[Callback], **changes: Any) -> Trainer:
    extra = config.trainer_options.get("callbacks") or []
    callbacks = [*callbacks, *(extra if isinstance(extra, list | tuple) else [extra])]

    def has(*kinds: type[Callback]) -> bool:
        return any(isinstance(callback, kinds) for callback in callbacks)

    # Lightning refuses its own callbacks unless the matching feature is on.
    needs_logger = has(LearningRateMonitor, DeviceStatsMonitor)
    options = {
        "accelerator": config.accelerator,
        "devices": config.devices,
        "num_nodes": config.num_nodes,
        "precision": config.precision,
        "gradient_clip_val": config.gradient_clip_val,
        "gradient_clip_algorithm": config.gradient_clip_algorithm,
        "accumulate_grad_batches": config.accumulate_grad_batches,
        "max_epochs": -1,
        "logger": needs_logger and EventLogger(changes.get("default_root_dir")),
        "enable_checkpointing": has(Checkpoint),
        "enable_progress_bar": has(ProgressBar),
        "enable_model_summary": has(ModelSummary),
        "inference_mode": False,  # evaluation must not leave tensors that training cannot use
        "use_distributed_sampler": True,  # for a val_dataloader, since ours shard themselves
        **config.trainer_options,
        **changes,
        "callbacks": callbacks,
    }
    if needs_processes(config):  # to predict; a caller that opened the TPU could train no more
        options["accelerator"] = "cpu"
    elif wants_xla(config):
        options |= xla_options(config)
    try:
        return Trainer(**options)
    except (MisconfigurationException, ValueError, ImportError) as error:
        raise ConfigError(f"Lightning cannot run with {config!r}: {error}") from error
    finally:
        restore_gru()


def widen(module: nn.Module, config: RunConfig, get_batch: Callable[[], Any]) -> Callable[[], Any]:
    """Go to float64 now, if the run does, since loading first would round the checkpoint.

    Returns `get_batch`, with its batch in the module's precision.
    """
    if config.precision not in (64, "64", "64-true"):
        return get_batch
    module.double()
    return lambda: DoublePrecision().convert_input(get_batch())


def single_device_trainer(config: RunConfig) -> Trainer:
    """A Trainer on the one of the run's devices that belongs to this process."""
    devices: int | list[int] = 1
    has_gpus = config.accelerator == "auto" and torch.cuda.is_available()
    if has_gpus or config.accelerator in ("gpu", "cuda"):
        given = -1 if config.devices == "auto" else config.devices
        indices = CUDAAccelerator.parse_devices(given) if torch.cuda.device_count() else []
        rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
        devices = [indices[rank % len(indices)]] if indices else 1
    return make_trainer(config, [], devices=devices, num_nodes=1, strategy="auto")


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hold back Lightning's tips and banners, and undo its change to Ctrl-C."""
    names = ["lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"]
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    restore_handlers = handlers_restorer()
    try:
        for logger in levels:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            for message in _NOISE:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
        restore_handlers()


@contextmanager
def compiled(network: nn.Module, owner: nn.Module, config: RunConfig) -> Iterator[None]:
    """Compile the network in place, so that parameter names stay, and undo it afterwards."""
    options = not wants_xla(config) and config.compile  # XLA compiles the whole step anyway
    layers = list(_callable_parts(network, owner)) if options else []
    for layer in layers:
        # A Model's own `compile` is Keras's.
        nn.Module.compile(layer, **(options if isinstance(options, Mapping) else {}))
    try:
        yield
    finally:
        for layer in layers:
            undo_compile(layer)


def _callable_parts(module: nn.Module, owner: nn.Module) -> Iterator[nn.Module]:
    if module is not owner and type(module).forward is not nn.Module.forward:
        yield module
    else:
        for child in module.children():
            if any(True for _ in child.parameters()):
                yield from _callable_parts(child, owner)


def _forks(config: RunConfig) -> bool:
    is_launched = "LOCAL_RANK" in os.environ or SLURMEnvironment.detect() or dist.is_initialized()
    return (
        config.accelerator in ("cpu", "auto")
        and isinstance(config.devices, int)
        and config.devices > 1
        and config.num_nodes == 1
        and not wants_xla(config)
        and "strategy" not in config.trainer_options
        and not is_launched
        and can_fork()
    )


@contextmanager
def _threads(config: RunConfig) -> Iterator[None]:
    if config.inter_op_threads not in (None, torch.get_num_interop_threads()):
        try:
            torch.set_num_interop_threads(config.inter_op_threads)
        except RuntimeError:
            warnings.warn(
                "inter_op_threads has no effect, because this process has fixed it already.",
                TorchportWarning,
                stacklevel=2,
            )
    before = torch.get_num_threads()
    if config.threads is None or config.threads == before:
        yield
        return
    torch.set_num_threads(config.threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
