"""A module's parameters, described as layers."""

import math
import re
from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchport_compat.mapping.axes import Mark
from torchport_compat.mapping.grouping import TensorGroup, group_tensors
from torchport_compat.mapping.layers import CellSpec, Layer, LayerKind, Port
from torchport_compat.mapping.names import tokens
from torchport_compat.mapping.observer import Trace
from torchport_compat.mapping.transforms import TRANSPOSE, Shape, Steps, permute, reshape
from torchport_compat.torch_utils.state import own_tensors
from torchport_compat.torch_utils.torch_internals import ConvBase, NormBase
from torchport_compat.torch_utils.wrappers import uncompiled_name

_NORM_ROLES = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "variance"}
_PARAMETRIZED = {
    "parametrizations.weight.original": "weight",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


def target_layers(
    module: nn.Module, tensors: Mapping[str, Tensor], trace: Trace | None
) -> list[Layer]:
    """Describe `tensors`, which are the module's, as layers in declared order."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    layers: list[Layer] = []
    for path, child in module.named_modules():
        own = _own_ports(path, child, names)
        if own:
            layers += _known_layers(path, child, own, trace)
    claimed = {port.name for layer in layers for port in layer.ports}
    bare = {
        name: tuple(tensor.shape)
        for name, tensor in tensors.items()
        if name not in claimed and (isinstance(tensor, nn.Parameter) or "running_" in name)
    }
    declared = {name: index for index, name in enumerate(tensors)}
    groups = group_tensors({name: _path(name) for name in bare}, bare, declared.__getitem__)
    layers += [_bare_layer(group, bare, trace) for group in groups]
    layers.sort(key=lambda layer: declared[layer.ports[0].name])
    for layer in layers:
        layer.name = layer.name or layer.ports[0].name  # the module is itself the layer
        if not {"reverse", "backward", "bw"}.isdisjoint(tokens(layer.name)):
            layer.traits |= {"backward"}
    if trace:
        trace.flow.place(layers)
    return layers


def _path(name: str) -> tuple[str, ...]:
    return tuple(part for part in uncompiled_name(name).split(".") if part)


def _own_ports(path: str, module: nn.Module, names: Mapping[int, str]) -> dict[str, Port]:
    """The module's own tensors by attribute, less those it shares with an earlier module."""
    own = {}
    tensors = own_tensors(module)
    if parametrize.is_parametrized(module, "weight"):
        inner = own_tensors(module.get_submodule("parametrizations.weight"))
        tensors |= {f"parametrizations.weight.{leaf}": tensor for leaf, tensor in inner.items()}
    for leaf, tensor in tensors.items():
        name = f"{path}.{leaf}" if path else leaf
        if names.get(id(tensor)) == name:
            # torch.nn.utils.prune and spectral_norm keep the trained values as `weight_orig`.
            plain = _PARAMETRIZED.get(leaf, leaf.removesuffix("_orig"))
            own[plain] = Port(name, "", tuple(tensor.shape))
    if "weight_g" in own and "weight_v" in own:  # a weight norm's direction is its kernel
        own["weight"] = own.pop("weight_v")
    return own


def _known_layers(
    path: str, module: nn.Module, own: Mapping[str, Port], trace: Trace | None
) -> Iterator[Layer]:
    if isinstance(module, nn.Linear | nn.Embedding | nn.EmbeddingBag | ConvBase):
        if "weight" in own:
            yield _kernel_layer(path, module, own)
        if gain := own.get("weight_g"):
            yield Layer(gain.name, (*_path(path), "g"), LayerKind.TENSOR, [gain])
    elif isinstance(module, nn.PReLU) and "weight" in own:
        yield Layer(path, _path(path), LayerKind.TENSOR, [own["weight"]])
    elif isinstance(module, NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm):
        ports = [
            _elementwise_port(own[leaf].name, role, own[leaf].shape, trace)
            for leaf, role in _NORM_ROLES.items()
            if leaf in own
        ]
        if ports:
            yield Layer(path, _path(path), LayerKind.NORM, ports)
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        yield from _torch_cells(path, module, own)
    elif isinstance(module, nn.MultiheadAttention):
        yield from _attention_inputs(path, own)
    elif "kernel" in own and "recurrent_kernel" in own:
        yield _keras_cell(path, module, own)
        if port := own.get("projection"):
            ports = [Port(port.name, "kernel", port.shape)]
            yield Layer(f"{path}.projection", (*_path(path), "projection"), LayerKind.KERNEL, ports)


def _kernel_layer(path: str, module: nn.Module, own: Mapping[str, Port]) -> Layer:
    weight = own["weight"]
    steps: Steps
    if isinstance(module, ConvBase):
        first, second, *window = weight.shape
        shape, rank = (*window, second, first), len(weight.shape)
        steps = permute([rank - 1, rank - 2, *range(rank - 2)])
        form = "transposed" if module.transposed else "conv"
        if form == "conv" and module.groups == module.in_channels > 1:
            depthwise = (*window, module.groups, first // module.groups)
            form, shape, steps = "depthwise", depthwise, reshape(depthwise, shape) + steps
    elif isinstance(module, nn.Linear):
        form, shape, steps = "dense", weight.shape[::-1], (TRANSPOSE,)
    else:
        form, shape, steps = "embedding", weight.shape, ()
    ports = [Port(weight.name, "kernel", shape, steps)]
    if "bias" in own:
        ports.append(Port(own["bias"].name, "bias", own["bias"].shape))
    return Layer(path, _path(path), LayerKind.KERNEL, ports, form, traits=frozenset({form}))


def _torch_cells(
    path: str, module: nn.RNNBase | nn.RNNCellBase, own: Mapping[str, Port]
) -> Iterator[Layer]:
    """One layer for each level and direction."""
    roles = {
        "weight_ih": "kernel",
        "weight_hh": "recurrent",
        "bias_ih": "bias",
        "bias_hh": "recurrent_bias",
    }
    suffixes = [found[1] for leaf in own if (found := re.fullmatch("weight_ih(.*)", leaf))]
    for suffix in suffixes:
        name = f"{path}.{suffix[1:]}".lstrip(".") if len(suffixes) > 1 else path
        gates = own[f"weight_ih{suffix}"].shape[0] // module.hidden_size
        # TensorFlow's GRU has its update gate first, and torch's its reset gate.
        reorder: Steps = ({"reorder": [0, 1, 0, 2]},) if gates == 3 else ()
        ports = [
            Port(port.name, role, port.shape[::-1], (TRANSPOSE,) * (len(port.shape) - 1) + reorder)
            for leaf, role in roles.items()
            if (port := own.get(leaf + suffix))
        ]
        yield Layer(
            name, _path(name), LayerKind.RECURRENT, ports, cell=CellSpec(gates, reset_after=True)
        )
        if port := own.get(f"weight_hr{suffix}"):
            ports = [Port(port.name, "kernel", port.shape[::-1], (TRANSPOSE,))]
            yield Layer(f"{name}.projection", (*_path(name), "projection"), LayerKind.KERNEL, ports)


def _keras_cell(path: str, module: nn.Module, own: Mapping[str, Port]) -> Layer:
    """A cell that holds its weights as Keras does, such as those of `torchport.nn`."""
    kernel, recurrent, bias = own["kernel"], own["recurrent_kernel"], own.get("bias")
    ports = [
        Port(kernel.name, "kernel", kernel.shape),
        Port(recurrent.name, "recurrent", recurrent.shape),
    ]
    if bias and len(bias.shape) == 2:
        row = bias.shape[1:]
        for index, role in enumerate(("bias", "recurrent_bias")):
            ports.append(Port(bias.name, role, row, reshape(row, (1, *row)), (0, index, index + 1)))
    elif bias:
        ports.append(Port(bias.name, "bias", bias.shape))
    cell = CellSpec(
        recurrent.shape[-1] // own.get("projection", recurrent).shape[0],
        getattr(module, "reset_after", len(ports) == 4 if bias else None),
        getattr(module, "forget_bias", 0.0),
    )
    return Layer(path, _path(path), LayerKind.RECURRENT, ports, cell=cell)


def _attention_inputs(path: str, own: Mapping[str, Port]) -> Iterator[Layer]:
    """The three dense layers that `nn.MultiheadAttention` packs into one parameter."""
    for index, part in enumerate(("query", "key", "value")):
        is_packed = "in_proj_weight" in own
        weight = own["in_proj_weight" if is_packed else f"{part[0]}_proj_weight"]
        width = weight.shape[0] // 3 if is_packed else weight.shape[0]
        rows = (0, index * width, (index + 1) * width)
        shape = (weight.shape[1], width)
        ports = [Port(weight.name, "kernel", shape, (TRANSPOSE,), rows if is_packed else None)]
        if "in_proj_bias" in own:
            ports.append(Port(own["in_proj_bias"].name, "bias", (width,), region=rows))
        name = f"{path}.{part}".lstrip(".")
        yield Layer(
            name, _path(name), LayerKind.KERNEL, ports, "dense", traits=frozenset({"dense"})
        )


def _bare_layer(group: TensorGroup, shapes: Mapping[str, Shape], trace: Trace | None) -> Layer:
    """Bare parameters have whatever layout the module's own code gives them."""
    layer = Layer(".".join(group.path), group.path, group.kind, [])
    for role, name in group.tensors.items():
        shape = shapes[name]
        if trace and name in trace.layouts and len(shape) > 1:
            port = _traced_port(name, role, shape, trace.layouts[name])
            layer.traits |= {trace.forms[name]}
        else:
            port = _elementwise_port(name, role, shape, trace)
            layer.free_layout |= role == "kernel" and not port.steps
        layer.ports.insert(0 if role == "kernel" else len(layer.ports), port)
    if layer.kind is LayerKind.RECURRENT:
        recurrent = shapes[group.tensors["recurrent"]]
        layer.cell = CellSpec(max(recurrent) // min(recurrent))
    if not group.path or group.path != group.scope:
        layer.name = layer.ports[0].name
    return layer


def _traced_port(name: str, role: str, shape: Shape, layout: tuple[int, ...]) -> Port:
    """`layout` may leave out axes of size 1, which lose their label in a reshape."""
    if math.prod(shape[axis] for axis in layout) != math.prod(shape):
        return Port(name, role, shape)
    order = [*(axis for axis in range(len(shape)) if axis not in layout), *layout]
    steps = permute([order.index(axis) for axis in range(len(shape))])
    return Port(name, role, tuple(shape[axis] for axis in order), steps)


def _elementwise_port(name: str, role: str, shape: Shape, trace: Trace | None) -> Port:
    """A tensor that spans a whole feature map has its channels last in TensorFlow."""
    met = trace.meets.get(name, {}) if trace and len(shape) > 1 else {}
    channels = [axis for axis, label in met.items() if label is Mark.CHANNEL]
    if len(channels) != 1 or Mark.SPATIAL not in met.values():
        return Port(name, role, shape)
    others = [axis for axis in range(len(shape)) if axis not in channels]
    return _traced_port(name, role, shape, (*others, *channels))
