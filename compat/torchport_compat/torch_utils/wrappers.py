"""Seeing through DistributedDataParallel, DataParallel and `torch.compile`."""

from torch import nn

from torchport_compat.torch_utils.torch_internals import COMPILED_CHILD, all_children


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any number of wrappers, or `module` itself."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    inner = all_children(module).get(COMPILED_CHILD)
    return module if inner is None else unwrap(inner)


def uncompiled_name(name: str) -> str:
    """A parameter's or a layer's path, without what `torch.compile` puts into it.

    Example:
        >>> uncompiled_name("encoder._orig_mod.dense.weight")
        'encoder.dense.weight'
    """
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)
