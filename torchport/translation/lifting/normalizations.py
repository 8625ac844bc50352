"""Batch, layer and instance normalization: fused or spelled out, in one mode or under a branch."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchport.translation.code import call, code
from torchport.translation.inference import rewrite
from torchport.translation.ir import Op, Program, Value, constant, python_data, same, uniform
from torchport.translation.layers import Source
from torchport.translation.lifting.context import Context, expression, source_of, vector_source
from torchport.translation.lifting.layout import on_channels
from torchport.translation.lifting.moments import Update, moment_axes, moving_updates, unshaped
from torchport.translation.lowering.arguments import without_defaults
from torchport.translation.lowering.operands import number
from torchport.translation.normalize.builder import like, simplified
from torchport.translation.patterns import AnyOf, P, match
from torchport_compat.graph import Graph, Ref
from torchport_compat.mapping.transforms import shape_after

_SPREAD = P("Add", "variance", P("Const", name="epsilon"))
_ROOT = AnyOf(P("Sqrt", _SPREAD), P("Pow", _SPREAD, 0.5))
_INVERSE = AnyOf(P("Rsqrt", _SPREAD), P("Reciprocal|Inv", _ROOT))
_FACTOR = AnyOf(P("Mul", _INVERSE, "scale"), _INVERSE, name="factor")
_UNDONE = P("Mul", P("Neg", "mean"), "factor")
_SHIFT = AnyOf(P("Sub", "offset", P("Mul", "mean", "factor")), _UNDONE, P("Add", _UNDONE, "offset"))
_CENTRED = P("Sub", "x", "mean")
_STANDARD = AnyOf(P("RealDiv", _CENTRED, _ROOT), P("Mul", _CENTRED, _INVERSE))
_SCALED = AnyOf(
    P("Mul", _STANDARD, "scale"),
    P("RealDiv", P("Mul", _CENTRED, "scale"), _ROOT),
    P("Mul", _CENTRED, P("Mul", _INVERSE, "scale")),
)
_SPELLED = AnyOf(P("Add", P("Mul", "x", _FACTOR), _SHIFT), P("Add", _SCALED, "offset"))
_SMALLEST_FUSED_EPSILON = 0.99e-5


@dataclass(frozen=True)
class _Norm:
    """One normalization. `mean` and `variance` are None where a fused op takes them itself."""

    x: Value
    scale: Value | None
    offset: Value | None
    mean: Value | None
    variance: Value | None
    epsilon: float
    fused: Op | None = None


def lift_batch_norm(op: Op, context: Context) -> dict[Value, Value] | None:
    result, effects = op.outputs[0], list[Value]()
    flag: Value | None
    if op.kind == "If":
        flag = op.inputs[0]
        modes = [_parse(_under(result, flag, holds, effects)) for holds in (True, False)]
    elif (norm := _parse(result)) is None:
        return None
    elif (flag := _switch(norm.mean)) is None:
        modes = [norm]
    else:
        pairs = ([_under(x, flag, h, effects) for x in (norm.mean, norm.variance)] for h in (1, 0))
        modes = [replace(norm, mean=mean, variance=variance) for mean, variance in pairs]
    if not all(modes):
        return None
    return _batch_norm(result, [m for m in modes if m], flag, effects, context)


def drop_updates(program: Program) -> Program:
    """Stop waiting for the assignments that batch norms now make themselves."""
    layers = (layer for op in program.ops for layer in op.attrs.get("layers", ()))
    tracked = {name for layer in layers for name in layer.updates}

    def without(op: Op) -> Any:
        if op.kind != "After":
            return simplified(op)
        left = [x for x in op.inputs[1:] if x.op.inputs[0].op.name not in tracked]
        return [like(op, op.inputs[0], *left) if left else op.inputs[0]]

    has_any = tracked and any(op.kind == "After" for op in program.ops)
    return rewrite(program, rule=without) if has_any else program


def lift_layer_norm(op: Op, context: Context) -> dict[Value, Value] | None:
    result = op.outputs[0]
    norm = _parse(result)
    if not norm or norm.fused or not (norm.mean and norm.variance and norm.scale and norm.offset):
        return None
    axes, rank = moment_axes(norm.x, norm.mean, norm.variance), norm.x.rank or 0
    weight, bias = (vector_source(x, rank, rank - 1) for x in (norm.scale, norm.offset))
    if not axes or not weight or not bias or norm.mean.rank != rank or _size(weight) != _size(bias):
        return None
    size, space = _size(weight), set(range(1, rank - 1))
    if axes == {rank - 1}:
        made = call("torch.nn.LayerNorm", size, eps=norm.epsilon)
    elif space and axes in (space, {*space, rank - 1}):
        made = call("torch.nn.GroupNorm", size if axes == space else 1, size, eps=norm.epsilon)
    else:
        return None
    if (layer := context.layer(made, {"weight": weight, "bias": bias})) is None:
        return None
    if axes == {rank - 1}:
        return {result: expression(code("{}({})", layer, norm.x), [result], op.name)[0]}
    # With its channels last in memory, the CPU's kernel loses three digits of a large image.
    return {
        result: on_channels(lambda x: code("{}({}.contiguous())", layer, x), norm.x, result, rank)
    }


def _parse(value: Value) -> _Norm | None:
    op = value.op
    if op.kind == "FusedBatchNorm" and value.index == 0:
        x, scale, offset, *statistics = op.inputs
        mean, variance = (None, None) if op.attrs["is_training"] else statistics
        return _Norm(x, scale, offset, mean, variance, _epsilon(op.attrs["epsilon"]), op)
    if op.kind == "BatchNormWithGlobalNormalization":
        x, mean, variance, offset, scale = op.inputs
        used = scale if op.attrs["scale_after_normalization"] else None
        return _Norm(x, used, offset, mean, variance, _epsilon(op.attrs["variance_epsilon"]))
    if op.kind != "Add" or not (found := match(_SPELLED, value)) or found["epsilon"].rank != 0:
        return None
    parts = [found.get(key) for key in ("scale", "offset", "mean", "variance")]
    return _Norm(found["x"], *parts, uniform(found["epsilon"]))  # type: ignore[arg-type,call-arg]


def _epsilon(number: float) -> float:
    return float(python_data(np.array(number, np.float32)))


def _switch(statistic: Value | None) -> Value | None:
    value = statistic and unshaped(statistic)
    while value and value.kind == "After":
        value = unshaped(value.op.inputs[0])
    return value.op.inputs[0] if value and value.kind == "If" else None


def _under(value: Any, flag: Value | None, holds: int, effects: list[Value]) -> Value:
    """What a value is in one mode. The assignments that it waits for are added to `effects`."""
    while True:
        op = (unshaped(value) if _switch(value) else value).op
        if op.kind == "After":
            value, effects[len(effects) :] = op.inputs[0], op.inputs[1:]
        elif op.kind == "If" and op.inputs[0] is flag:
            value = op.inputs[1 if holds else 2]
        else:
            return value  # type: ignore[no-any-return]


def _batch_norm(
    result: Value, modes: list[_Norm], flag: Value | None, effects: list[Value], context: Context
) -> dict[Value, Value] | None:
    norm = modes[0]
    rank = len(norm.fused.attrs["data_format"]) if norm.fused else norm.x.rank or 0
    axis = _channel_axis(norm, rank)
    on_batch = [m for m in modes if m.mean is None or not source_of(m.mean)]
    on_stored = [m for m in modes if m not in on_batch]
    if axis is None or len(on_batch) > 1 or len(on_stored) > 1 or not _are_one_layer(modes):
        return None
    for batch in (m for m in on_batch if m.mean and m.variance):
        parts = [_under(x, None, True, effects) for x in (batch.mean, batch.variance)]
        if moment_axes(norm.x, *parts) != set(range(rank)) - {axis}:
            return None
    statistics = [(m.mean, m.variance) for m in on_stored] or [_tracked(on_batch[0], context)]
    given = dict(zip(("running_mean", "running_var"), statistics[0], strict=True))
    given |= {"weight": norm.scale, "bias": norm.offset}
    neutral = {"weight": 1, "bias": 0}
    present = {
        k: x for k, x in given.items() if x and (k not in neutral or uniform(x) != neutral[k])
    }
    weights: Any = {key: vector_source(x) for key, x in present.items()}
    if None in weights.values() or len({*map(_size, weights.values())}) != 1:
        return None
    size = _size(next(iter(weights.values())))
    for key, start in (("running_mean", 0), ("running_var", 1)):
        weights.setdefault(key, Source(constant(np.full(size, start, np.float32))))
    names = [weights[key].value.op.name for key in ("running_mean", "running_var")]
    updates = [_updates(context).get(name) for name in names]
    momenta = {update and update.momentum for update in updates}
    is_tracked = len(momenta) == 1 and None not in momenta
    if any(not is_tracked or x.op.inputs[0].op.name not in names for x in effects):
        return None
    is_fused = norm.fused is not None and norm.epsilon >= _SMALLEST_FUSED_EPSILON
    if norm.epsilon <= 0 or (is_tracked and is_fused != bool(norm.fused)):
        return None
    told = context.graph.training_mode.momenta.get(names[0], 0.99)
    settings = {
        "momentum": (momenta.pop() if is_tracked else told or 0.99, 0.99),
        "epsilon": (1e-5 if norm.epsilon == 1.001e-5 and is_fused else norm.epsilon, 1e-3),
        "center": ("bias" in weights, True),
        "scale": ("weight" in weights, True),
        "fused": (is_fused, rank == 4),
    }
    options = without_defaults(settings)
    mode = None if flag else bool(on_batch)
    layer = context.layer(
        call(f"nn.BatchNorm{max(rank - 2, 1)}d", size, **options),
        dict(sorted(weights.items(), key=lambda item: item[1].value.kind == "Const")),
        updates=tuple(names) if is_tracked else (),
    )
    if layer is None:
        return None
    if flag is None:
        training: Any = _fixed_mode(bool(mode), context) if told or mode else False
        if training is None:
            context.saved_modes[layer] = bool(mode)
    else:
        is_direct = modes[0] is on_batch[0]
        training = number(flag) if is_direct else code("not {}", number(flag))
        training = None if is_direct and flag.kind == "Training" else training

    def run(x: Value) -> Any:
        if training is None:
            return code("{}({})", layer, x)
        return code("{}({}, training={})", layer, x, training)

    return {result: on_channels(run, norm.x, result, rank, is_first=axis == 1)}


def _are_one_layer(modes: list[_Norm]) -> bool:
    def is_alike(a: Value | None, b: Value | None) -> bool:
        if a is None or b is None:
            return a is b
        return same(unshaped(a), unshaped(b)) or uniform(a) == uniform(b) is not None

    a, b = modes[0], modes[-1]
    is_same = a.x is b.x and a.epsilon == b.epsilon and a.x.dtype == "float32"
    return is_same and is_alike(a.scale, b.scale) and is_alike(a.offset, b.offset)


def _channel_axis(norm: _Norm, rank: int) -> int | None:
    if norm.fused:
        layout = norm.fused.attrs["data_format"]
        return {"NHWC": 3, "NCHW": 1, "NDHWC": 4, "NCDHW": 1}.get(layout)
    shapes = [x.shape for x in (norm.scale, norm.offset, norm.mean, norm.variance) if x]
    if not 2 <= rank <= 5 or any(shape is None or len(shape) > rank for shape in shapes):
        return None
    axes = {rank - len(s) + at for s in shapes if s for at, size in enumerate(s) if size != 1}
    is_first = not axes and (norm.x.shape or (None,))[-1] != 1  # one channel fits either layout
    return 1 if is_first else next((axis for axis in (rank - 1, 1) if axes <= {axis}), None)


def _size(source: Source) -> int:
    return shape_after(source.value.shape, source.steps)[0]  # type: ignore[arg-type]


def _updates(context: Context) -> dict[Any, Update]:
    """The graph's moving averages, by their variable and by each tensor that they follow."""
    if "updates" not in context.cache:
        updates = moving_updates(context.graph)
        context.cache["updates"] = {key: u for u in updates for key in (*u.batch, u.variable)}
    return context.cache["updates"]  # type: ignore[no-any-return]


def _tracked(norm: _Norm, context: Context) -> tuple[Value | None, Value | None]:
    """The variables that follow a batch's statistics, in a graph that never reads them."""
    batch: Any = norm.fused.outputs[1:3] if norm.fused else (norm.mean, norm.variance)
    values = [unshaped(_under(x, None, True, [])) for x in batch]
    found = [_updates(context).get(Ref(x.op.name, x.index)) for x in values]
    if not all(update and context.graph.variables[update.variable].key for update in found):
        return None, None
    mean, variance = (context.variable(update.variable) for update in found if update)
    return mean, variance


def _fixed_mode(on_batch: bool, context: Context) -> bool | None:
    """The `training` to call a norm with that the graph runs in one mode. None is the module's."""
    if on_batch and _is_estimator(context.graph):
        context.notes[
            "The graph was saved in training mode. Its batch norms follow train() and eval()."
        ] = None
        return None
    if "trains" not in context.cache:
        nodes = context.graph.nodes.values()
        context.cache["trains"] = any(
            "Apply" in node.op or "Grad" in node.op[-6:] for node in nodes
        )
    if not on_batch and not context.cache["trains"] and not context.has_fixed_flag:
        return None  # an export for inference, which a user may well fine-tune
    uses = "each batch's" if on_batch else "their moving"
    context.notes[
        f"Batch norms called with training={on_batch} use {uses} statistics in any mode, as the "
        "graph does. Remove that argument to have them follow train() and eval()."
    ] = None
    return on_batch


def _is_estimator(graph: Graph) -> bool:
    """An Estimator makes its step first. The graph that it evaluates with is not saved."""
    is_supervised = "report_uninitialized_variables/stack" in graph.nodes
    return is_supervised and next(iter(graph.nodes)).startswith("global_step")
