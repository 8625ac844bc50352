"""Recurrent cells as TensorFlow and Keras store them, brought to Keras's layout.

That layout is `kernel [in, gates * units]`, `recurrent [units, gates * units]` and one or two
biases, with an LSTM's gates in the order i, f, g, o and a GRU's in the order z, r, h.
"""

from collections.abc import Mapping
from dataclasses import replace

from torchport_compat.mapping.checkpoint_metadata import CheckpointMetadata
from torchport_compat.mapping.grouping import TensorGroup
from torchport_compat.mapping.layers import CellSpec, Layer, LayerKind, Port, Region
from torchport_compat.mapping.names import tokens
from torchport_compat.mapping.transforms import TRANSPOSE, Shape, Steps, reshape

TF1_FORGET_BIAS = 1.0


def recurrent_layers(
    groups: list[TensorGroup], shapes: Mapping[str, Shape], metadata: CheckpointMetadata
) -> tuple[list[Layer], list[TensorGroup]]:
    """Pick out the groups that are cells. Returns their layers, and the other groups."""
    by_path = {_cell_path(group): group for group in groups if "kernel" in group.tensors}
    layers, taken = [], set()
    for group in groups:
        path, layer = _cell_path(group), None
        if group.kind is LayerKind.RECURRENT:
            layer = _keras_cell(group, shapes, metadata)
        elif path[-1:] == ("gates",) and (candidate := by_path.get((*path[:-1], "candidate"))):
            if layer := _fused_gru(path[:-1], group, candidate, shapes):
                taken.add(id(candidate))
        elif path[-1:] == ("gates",) and (parts := _candidate_parts(path[:-1], by_path)):
            if layer := _cudnn_gru(path[:-1], group, parts, shapes):
                taken.update(map(id, parts))
        elif by_path.get(path) is group and (gates := _gates_by_name(path)):
            projection = by_path.get((*path, "projection"))
            state = shapes[projection.tensors["kernel"]][-1] if projection else None
            ports = [Port(name, role, shapes[name]) for role, name in group.tensors.items()]
            layer = fused_cell(Layer("/".join(path), path, LayerKind.KERNEL, ports), gates, state)
        if layer:
            layers.append(layer)
            taken.add(id(group))
    return layers, [group for group in groups if id(group) not in taken]


def fused_cell(dense: Layer, gates: int, state: int | None = None) -> Layer | None:
    """Read a dense layer as a TensorFlow 1 cell, whose one kernel takes input and state together.

    Args:
        dense: The kernel and the bias.
        gates: 4 for an LSTM, 1 for a plain cell.
        state: The size of the state, if a projection makes it differ from the number of units.
    """
    kernel, bias = dense.port("kernel"), dense.port("bias")
    if kernel is None or len(kernel.shape) != 2 or kernel.shape[1] % gates:
        return None
    state = state or kernel.shape[1] // gates
    if kernel.shape[0] <= state:
        return None
    order = [0, 2, 1, 3] if gates == 4 else None  # it holds the gates as i, g, f, o
    ports = _cut(kernel, state, order) + ([_reordered(bias, order)] if bias else [])
    cell = CellSpec(gates, forget_bias=None if gates == 4 else 0.0)
    return replace(dense, kind=LayerKind.RECURRENT, ports=ports, cell=cell, form=None)


def refusal(source: CellSpec, target: CellSpec) -> str | None:
    """Why the two cells cannot compute the same, if they cannot."""
    if source.gates != 3 or None in (source.reset_after, target.reset_after):
        return None
    if source.reset_after and not target.reset_after:
        return (
            "this GRU applies its reset gate after the recurrent product, and the module's before "
            "it. Pass reset_after=True to the cell"
        )
    if target.reset_after and not source.reset_after:
        return (
            "this GRU applies its reset gate before the recurrent product, and the module's after "
            "it, as nn.GRU always does, so no weights can make them agree. Use "
            "torchport.nn.RNN(torchport.nn.GRUCell(..., reset_after=False))"
        )
    return None


def _cell_path(group: TensorGroup) -> tuple[str, ...]:
    """Before version 1.0, a cell's variables lay in a scope of their own."""
    path = tuple(part.lower() if part in ("Gates", "Candidate") else part for part in group.path)
    return path[:-1] if path[-1:] == ("Linear",) else path


def _gates_by_name(path: tuple[str, ...]) -> int | None:
    words = tokens(path[-1]) if path else ()
    if "cell" not in words:
        return None
    return 4 if "lstm" in words else 1 if "rnn" in words else None


def _cut(kernel: Port, state: int, order: list[int] | None) -> list[Port]:
    rows, columns = kernel.shape
    ranges = {"kernel": (0, rows - state), "recurrent": (rows - state, rows)}
    return [
        _reordered(
            Port(kernel.name, role, (b - a, columns), (*kernel.steps, {"slice": [0, a, b]})), order
        )
        for role, (a, b) in ranges.items()
    ]


def _reordered(port: Port, order: list[int] | None) -> Port:
    steps = ({"reorder": [len(port.shape) - 1, *order]},) if order else ()
    return replace(port, steps=port.steps + steps)


def _fused_gru(
    path: tuple[str, ...], gates: TensorGroup, candidate: TensorGroup, shapes: Mapping[str, Shape]
) -> Layer | None:
    """TensorFlow 1's GRU has one kernel for the gates r and z, and one for the candidate."""
    shape = shapes[candidate.tensors["kernel"]]
    if len(shape) != 2 or shapes[gates.tensors["kernel"]] != (shape[0], 2 * shape[1]):
        return None
    units, ports = shape[1], []
    for group, start, stop, order in ((gates, 0, 2, [1, 0]), (candidate, 2, 3, None)):
        for role in ("kernel", "bias"):
            if name := group.tensors.get(role):
                port = Port(name, role, shapes[name])
                parts = _cut(port, units, order) if role == "kernel" else [_reordered(port, order)]
                region = (len(port.shape) - 1, start * units, stop * units)
                whole = [(*part.shape[:-1], 3 * units) for part in parts]
                ports += [
                    replace(part, shape=size, region=region)
                    for part, size in zip(parts, whole, strict=True)
                ]
    return Layer(
        "/".join(path), path, LayerKind.RECURRENT, ports, cell=CellSpec(3, reset_after=False)
    )


def _candidate_parts(
    path: tuple[str, ...], by_path: Mapping[tuple[str, ...], TensorGroup]
) -> list[TensorGroup]:
    paths = [(*path, "candidate", f"{part}_projection") for part in ("input", "hidden")]
    return [by_path[part] for part in paths] if all(map(by_path.__contains__, paths)) else []


def _cudnn_gru(
    path: tuple[str, ...], gates: TensorGroup, parts: list[TensorGroup], shapes: Mapping[str, Shape]
) -> Layer | None:
    """`tf.contrib.cudnn_rnn` saves the gates r and z as one layer, and the candidate as two."""
    if not all("bias" in group.tensors for group in (gates, *parts)):
        return None
    kernel, bias = (Port(gates.tensors[r], r, shapes[gates.tensors[r]]) for r in ("kernel", "bias"))
    units, ports = bias.shape[-1] // 2, []
    if len(kernel.shape) != 2 or shapes[parts[1].tensors["kernel"]] != (units, units):
        return None

    def place(port: Port, gate: int, steps: Steps = ()) -> Port:
        region = (len(port.shape) - 1, gate * units, (gate + 1) * units)
        return Port(port.name, port.role, (*port.shape[:-1], 3 * units), port.steps + steps, region)

    for port in (*_cut(kernel, units, None), bias):
        for gate, start in enumerate((units, 0)):
            ports.append(
                place(port, gate, ({"slice": [len(port.shape) - 1, start, start + units]},))
            )
    for group, roles in zip(
        parts, [("kernel", "bias"), ("recurrent", "recurrent_bias")], strict=True
    ):
        for name, role in zip((group.tensors["kernel"], group.tensors["bias"]), roles, strict=True):
            ports.append(place(Port(name, role, shapes[name]), 2))
    return Layer("/".join(path), path, LayerKind.RECURRENT, ports, cell=CellSpec(3, True))


def into_torch_gru(gate: Port) -> tuple[Steps, Region]:
    """The steps and the region for one gate's port, in a GRU of torch's, whose order is r, z, h."""
    assert gate.region
    _, start, stop = gate.region
    units = stop - start
    start = (units, 0, 2 * units)[start // units]
    return gate.steps + (TRANSPOSE,) * (len(gate.shape) - 1), (0, start, start + units)


def _keras_cell(
    group: TensorGroup, shapes: Mapping[str, Shape], metadata: CheckpointMetadata
) -> Layer | None:
    kernel, recurrent, bias = (group.tensors.get(r, "") for r in ("kernel", "recurrent", "bias"))
    if len(shapes[recurrent]) != 2 or len(shapes[kernel]) != 2 or not shapes[recurrent][0]:
        return None
    units, width = shapes[recurrent]
    gates = width // units
    is_cudnn = shapes.get(bias) == (2 * width,)
    ports = [
        Port(name, role, shapes[name], _from_cudnn(shapes[name], gates) if is_cudnn else ())
        for name, role in ((kernel, "kernel"), (recurrent, "recurrent"))
    ]
    reset_after = metadata.config(kernel).get("reset_after")
    if is_cudnn or shapes.get(bias) == (2, width):
        reset_after = True
        for index, role in enumerate(("bias", "recurrent_bias")):
            half = {"slice": [0, index * width, (index + 1) * width]}
            ports.append(Port(bias, role, (width,), (*reshape(shapes[bias], (2 * width,)), half)))
    elif bias:
        reset_after = False
        ports.append(Port(bias, "bias", shapes[bias]))
    cell = CellSpec(gates, reset_after)
    return Layer("/".join(group.path), group.path, LayerKind.RECURRENT, ports, cell=cell)


def _from_cudnn(shape: Shape, gates: int) -> Steps:
    """Each gate's block of a CuDNN kernel holds the values of its own transpose."""
    rows, width = shape
    return (
        {"reshape": [rows, gates, width // gates]},
        {"permute": [1, 0, 2]},
        {"reshape": [width, rows]},
        TRANSPOSE,
    )
