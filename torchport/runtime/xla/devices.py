"""What the runtime asks of torch-xla, whose tensors are computed only when a graph is cut."""

import os
import pickle
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from torchport._tpu import count_chips, keep_torch_xla_offline
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.rng import derive_seed

T = TypeVar("T")


def is_installed() -> bool:
    return find_spec("torch_xla") is not None


def uses_tpu() -> bool:
    """Whether there is a TPU, and `PJRT_DEVICE` does not choose another runtime."""
    return os.environ.get("PJRT_DEVICE", "TPU") == "TPU" and count_chips() > 0


def has_started() -> bool:
    """Whether this process has opened XLA's devices, after which it cannot be forked."""
    torch_xla = sys.modules.get("torch_xla")
    return torch_xla is not None and torch_xla._XLAC._xla_runtime_is_initialized()


def join_replicas(local_rank: int, processes: int) -> int:
    """Open this process's chip, and return its rank. torch-xla offers only whole launchers."""
    from torch_xla import runtime
    from torch_xla._internal import pjrt

    pjrt.initialize_multiprocess(local_rank, processes)
    return int(runtime.global_ordinal())


def require_xla() -> None:
    """Choose the runtime, or say what to install. No device is opened."""
    if not is_installed():
        raise ConfigError(
            "Running on XLA needs torch-xla, and the release of torch with the same number: "
            "pip install 'torch==2.9.*' 'torch-xla==2.9.*' (on a TPU, 'torch-xla[tpu]==2.9.*')."
        )
    keep_torch_xla_offline()
    os.environ.setdefault("PJRT_DEVICE", "TPU" if count_chips() else "CPU")
    try:
        import torch_xla  # noqa: F401
    except ImportError as error:
        raise ConfigError(
            f"torch-xla is installed, but does not load ({error}). It needs the release of torch "
            f"with the same number, and this is torch {torch.__version__}. It also needs Python's "
            "shared library on the system's library path."
        ) from error
    restore_gru()


def restore_gru() -> None:
    """Undo torch-xla's replacement of `nn.GRU`, which happens on import.

    Its own runs only on XLA, and modules are built, traced and exported on the CPU.
    """
    if nn.GRU.__module__.startswith("torch_xla."):
        nn.GRU = nn.modules.GRU  # type: ignore[misc]


def start_spmd(devices: int | None) -> int:
    """Put this process in SPMD mode for good, and return the number of its devices."""
    require_xla()
    from torch_xla import runtime

    if not has_started():
        if devices is not None:
            os.environ.setdefault("CPU_NUM_DEVICES", str(devices))
        if not runtime.is_spmd():
            runtime.use_spmd()
    elif not runtime.is_spmd():  # torch-xla offers to switch, and crashes some steps later
        raise ConfigError(
            "This process has run XLA on one device, and cannot change to several. Start a new "
            f"process, or on the CPU runtime set CPU_NUM_DEVICES={devices or 2} before it starts."
        )
    found: int = runtime.global_runtime_device_count()
    if devices not in (None, found):
        raise ConfigError(
            f"XLA has {found} devices in this process, and SPMD uses them all. Ask for {found}, "
            f"or on the CPU runtime start a new process with CPU_NUM_DEVICES={devices}."
        )
    return found


def run_pending(device: torch.device) -> None:
    """On XLA, start what has been traced so far, as one graph. The host does not wait for it."""
    if device.type == "xla":
        import torch_xla

        torch_xla.sync()


def seed_batch(*place: int) -> None:
    """Make the device's random numbers a function of torch's seed and the place in the run.

    XLA's own generator moves on whenever a graph is cut, so summaries and checkpoints would
    change the dropout that follows them, and a resumed run could not repeat it.
    """
    from torch_xla.core import xla_model

    xla_model.set_rng_state(derive_seed(torch.initial_seed(), *place))


def sum_replicas(tensor: Tensor) -> Tensor:
    """The sum over all processes, as a part of the graph."""
    from torch_xla.core import xla_model

    total: Tensor = xla_model.all_reduce(xla_model.REDUCE_SUM, tensor)
    return total


def gather_replicas(value: T) -> list[T]:
    """Every process's value, in the order of the ranks. Its tensors must be on the host."""
    from torch_xla.core import xla_model

    return [pickle.loads(part) for part in xla_model.rendezvous("gather", pickle.dumps(value))]


def copy_from_first_replica(tensors: list[Tensor]) -> None:
    """Give `tensors` the values that they have on rank 0."""
    from torch_xla import runtime

    if not tensors:
        return
    # torch-xla's broadcast multiplies the other ranks' values by 0, which turns infinities to NaN.
    # The flag is sent as data, and not as a constant, so that every rank compiles the same graph.
    is_first = torch.tensor([runtime.global_ordinal() == 0] * 2).to(tensors[0].device)[0]
    with torch.no_grad():
        for tensor in tensors:
            tensor.copy_(sum_replicas(torch.where(is_first, tensor, torch.zeros_like(tensor))))
    run_pending(tensors[0].device)


def connect_metrics(modules: Iterable[nn.Module]) -> None:
    """Let metrics add up over XLA's processes. Left alone they know only `torch.distributed`."""
    for metric in (part for module in modules for part in module.modules()):
        if isinstance(metric, Metric):
            metric.dist_sync_fn, metric.distributed_available_fn = _gather_state, has_started


def _gather_state(state: Tensor, group: Any = None) -> list[Tensor]:
    return [part.to(state.device) for part in gather_replicas(state.cpu())]
