"""Seeing through DistributedDataParallel, DataParallel and `torch.compile`."""

from torch import nn

_COMPILED = "_orig_mod"  # torch.compile offers no public way to the module that it wraps


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any number of wrappers, or `module` itself."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    inner = dict(module.named_children()).get(_COMPILED)
    return module if inner is None else unwrap(inner)


def uncompiled_name(name: str) -> str:
    """A parameter's or a layer's path, without what `torch.compile` puts into it.

    Example:
        >>> uncompiled_name("encoder._orig_mod.dense.weight")
        'encoder.dense.weight'
    """
    return ".".join(part for part in name.split(".") if part != _COMPILED)
