"""What can be said about flattens when the module could not be run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from torchport_compat.mapping.axes import Features, Flat
from torchport_compat.mapping.layers import Layer, LayerKind
from torchport_compat.mapping.observer import Trace
from torchport_compat.torch_utils.torch_internals import ConvBase


def declared_flattens(module: nn.Module) -> Trace:
    """Read flattens from each `nn.Sequential` of plain layers, where declaring is running."""
    trace = Trace()
    paths = {layer: path for path, layer in module.named_modules()}
    nested = {c for m in paths if type(m) is nn.Sequential for c in m if type(c) is nn.Sequential}
    for sequence in (m for m in paths if type(m) is nn.Sequential and m not in nested):
        channels, is_flat = 0, False
        for layer in _unrolled(sequence):
            weight = getattr(layer, "weight", None)
            if isinstance(layer, ConvBase):
                channels, is_flat = layer.out_channels, False
            elif type(layer) is nn.Flatten and layer.start_dim == 1:
                is_flat = True
            elif isinstance(layer, nn.Flatten) or not _is_library_layer(layer):
                channels = 0
            elif is_flat and channels and weight is not None and weight.shape[-1] % channels == 0:
                size = weight.shape[-1]
                label = Flat((Features(size, (1, channels, size // channels)),))
                for name, tensor in layer.state_dict(prefix=f"{paths[layer]}.").items():
                    if tensor.ndim == weight.ndim:
                        trace.meets[name] = {tensor.ndim - 1: label}
            if isinstance(layer, nn.Linear):
                channels = 0
    return trace


def beside_flattens(targets: Sequence[Layer]) -> list[Layer]:
    """The layers whose sizes allow that they read a flattened map, or are reshaped into one."""
    kernels = [layer for layer in targets if layer.kind in (LayerKind.KERNEL, LayerKind.RECURRENT)]
    maps = [layer for layer in kernels if len(layer.ports[0].shape) > 2]
    channels = {size for layer in maps for size in layer.ports[0].shape[-2:] if size > 1}
    dense = {
        layer: layer.ports[0].shape
        for layer in kernels
        if len(layer.ports[0].shape) == 2 and layer.form != "embedding"
    }

    def holds_map(size: int) -> bool:
        return any(size > count and size % count == 0 for count in channels)

    # An end that no other dense layer can join is the likely place, if there is one.
    inputs, outputs = (Counter(shape[end] for shape in dense.values()) for end in (0, 1))
    possible, likely = [], []
    for layer, (size_in, size_out) in dense.items():
        if holds_map(size_in) or holds_map(size_out):
            possible.append(layer)
        if holds_map(size_in) and outputs[size_in] == (size_in == size_out):
            likely.append(layer)
        elif holds_map(size_out) and inputs[size_out] == (size_in == size_out):
            likely += [layer] if any(x.form == "transposed" for x in maps) else []
    return likely or possible


def _unrolled(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _unrolled(child)
    else:
        yield module


def _is_library_layer(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith(("torch.nn.modules.", "torchport.nn."))
