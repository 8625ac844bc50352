"""A second device that computes on the CPU, and refuses what CUDA and NCCL refuse.

Using it changes the process for good, so call `stand_in` in a child.
"""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.nn.parallel import DistributedDataParallel
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "standin"
IS_AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

_COPIES = {"copy_", "_to_copy", "_has_compatible_shallow_copy_type"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # take indices on the CPU
_HOST_ARGUMENT = {"_pack_padded_sequence", "barrier"}
_OBJECT_COLLECTIVES = ["all_gather_object", "broadcast_object_list"]


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        values = values.to_dense() if values.is_sparse else values  # a subclass cannot be sparse
        geometry = (values.shape, values.stride(), values.storage_offset())
        tensor = cls._make_wrapper_subclass(cls, *geometry, dtype=values.dtype, device=f"{NAME}:0")
        tensor.host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def __format__(self, spec):
        return format(self.host, spec)

    def __reduce_ex__(self, protocol):
        return DeviceTensor, (self.host,)

    def tolist(self):
        return self.host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {NAME} tensor to numpy")
        return self.host.numpy(force=True)


def _check(operation, args, tensors):
    name = operation.overloadpacket.__name__
    on_host = [x for x in tensors if not isinstance(x, DeviceTensor)]
    if name in _COPIES | _HOST_ARGUMENT or not on_host:
        return
    if operation.namespace == "c10d":
        raise RuntimeError(f"{name} was given a CPU tensor")
    if name in _INDEXING:
        is_mixed = len(on_host) < len(tensors) and not isinstance(args[0], DeviceTensor)
    else:  # a number on the CPU may take part, as long as it is not written to
        is_written = operation._schema.is_mutable and any(x is args[0] for x in on_host)
        is_mixed = len(on_host) < len(tensors) and (is_written or any(x.ndim for x in on_host))
    if is_mixed:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


def _compute(operation, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    _check(operation, args, tensors)
    wrappers = {id(x.host): x for x in tensors if isinstance(x, DeviceTensor)}
    is_on_device = bool(wrappers)
    if kwargs.get("device") is not None:
        is_on_device = torch.device(kwargs["device"]).type == NAME
        kwargs = kwargs | {"device": torch.device("cpu")} if is_on_device else kwargs
    args, kwargs = tree_map_only(DeviceTensor, lambda x: x.host, (args, kwargs))
    result = operation(*args, **kwargs)
    if not is_on_device:
        return result
    known = wrappers | {id(x): x for x in tensors}  # which an operation in place returns
    return tree_map_only(
        torch.Tensor, lambda x: known[id(x)] if id(x) in known else DeviceTensor(x), result
    )


class _EveryOperation(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})


class StandIn(CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)] * devices


class _StandInDDP(DDPStrategy):
    def _setup_model(self, model):  # Lightning's would open a CUDA stream
        return DistributedDataParallel(model, **self._ddp_kwargs)

    def _get_process_group_backend(self):
        return "gloo"


def _choose_strategy(connector, choose=_AcceleratorConnector._choose_strategy):
    if not isinstance(connector._accelerator_flag, StandIn):
        return choose(connector)
    device, *others = connector._parallel_devices
    return _StandInDDP() if others else SingleDeviceStrategy(device)


def _unchecked(collective):
    """torch puts pickled objects on whichever device the backend needs."""

    def call(*args, **kwargs):
        with _disable_current_modes():
            return collective(*args, **kwargs)

    return call


def _allocate(size, stride, dtype=None, **_):
    return DeviceTensor(torch.empty_strided(size, stride, dtype=dtype))


def _fill(source, target, *_):
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


@contextmanager
def stand_in():
    """Yield the Lightning accelerator. Inside the block, `device=NAME` works."""
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    torch.autograd.set_multithreading_enabled(False)
    # `torch.tensor(device=...)` is not shown to a dispatch mode.
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("empty_strided", _allocate, "PrivateUse1")
    kernels.impl("_copy_from", _fill, "PrivateUse1")
    objects = {name: _unchecked(getattr(dist, name)) for name in _OBJECT_COLLECTIVES}
    with (
        mock.patch.object(_AcceleratorConnector, "_choose_strategy", _choose_strategy),
        mock.patch.multiple(dist, **objects),
        _EveryOperation(),
    ):
        yield StandIn()
