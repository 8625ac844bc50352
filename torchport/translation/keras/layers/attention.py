"""Attention: with several heads, by dot products, and additive."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from torchport.translation.code import call as written
from torchport.translation.code import code
from torchport.translation.ir import Value
from torchport.translation.keras.calls import Call, Tensor, sizes_of
from torchport.translation.keras.config import Settings
from torchport.translation.keras.layers.activations import FAR_BELOW
from torchport.translation.keras.layers.core import project
from torchport.translation.keras.layers.noise import drop_out
from torchport.translation.keras.table import translates
from torchport.translation.lowering.table import Unsupported

_PROJECTIONS = ("query", "key", "value", "output")


def _projections(settings: Settings) -> list[str]:
    kinds = ("kernel", "bias") if settings["use_bias"] else ("kernel",)
    return [f"{name}_dense/{kind}" for name in _PROJECTIONS for kind in kinds]


@translates("MultiHeadAttention", "GroupedQueryAttention", weights=_projections)
def multi_head(
    call: Call,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    attention_mask: Tensor | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    **masks: Tensor,
) -> list[Tensor]:
    settings = call.settings
    settings.ignore("num_heads", "key_dim", "value_dim", "output_shape", "head_dim")
    settings.ignore(
        "num_query_heads", "num_key_value_heads", "query_shape", "key_shape", "value_shape"
    )
    batch, *space, _ = call.shape(query.value)
    axes = call.axes(query.value, settings.get("attention_axes", range(1, len(space) + 1)))
    if len(axes) != len(space) or (len(space) > 1 and (attention_mask or return_attention_scores)):
        raise Unsupported("it attends along some axes only, or has masks or scores over several")
    inputs = {"query": query, "key": key or value, "value": value}
    q, k, v = (_heads(call, name, x.value) for name, x in inputs.items())
    if (groups := (call.shape(q)[1] or 1) // (call.shape(k)[1] or 1)) > 1:
        k, v = (
            call.expression(
                code("{}.repeat_interleave({}, dim=1)", x, groups),
                x,
                (batch, call.shape(q)[1], *call.shape(x)[2:]),
            )
            for x in (k, v)
        )

    own = {name: x.mask for name, x in inputs.items()} if call.version.since(2, 10) else {}
    own |= {name.removesuffix("_mask"): mask.value for name, mask in masks.items()}
    parts = [
        call.op("ExpandDims", call.cast(mask, "bool"), -1 if name == "query" else -2)
        for name, mask in own.items()
        if mask and (name != "key" or mask is not own.get("value"))
    ]
    parts += [call.cast(attention_mask.value, "bool")] if attention_mask else []
    rate = settings.get("dropout", 0.0)
    if parts or return_attention_scores:
        y, weights = _attend_with_masks(
            call, q, k, v, parts, use_causal_mask, return_attention_scores
        )
    else:
        options: dict[str, Any] = {"is_causal": True} if use_causal_mask else {}
        if rate and call.training is not False:
            options["dropout_p"] = (
                rate if call.training else code("{} if self.training else 0.0", rate)
            )
        attended = written("F.scaled_dot_product_attention", q, k, v, **options)
        y = weights = call.expression(attended, q, (*call.shape(q)[:3], call.shape(v)[3]))

    kernel = sizes_of(call.weights["output_dense/kernel"])
    joined = code("{}.transpose(1, 2).flatten(2)", y)
    y = call.expression(joined, y, (batch, call.shape(y)[2], math.prod(kernel[:2])))
    y = project(call, y, "output_dense", 2, "output")
    if len(space) > 1 or len(kernel) > 3:
        shaped = code("{}.reshape(*{}.shape[:-1], *{})", y, query.value, kernel[2:])
        y = call.expression(shaped, y, (batch, *space, *kernel[2:]))
    output = Tensor(y, query.mask if call.version.since(3, 8) else own.get("query", query.mask))
    if call.version.since(3, 8) and call.layer.kind == "MultiHeadAttention":
        for x in inputs.values():  # it takes their masks from all the layers that read them later
            x.mask = None
    return [output, *[Tensor(weights)] * return_attention_scores]


def _heads(call: Call, name: str, x: Value) -> Value:
    """One projection, as `[batch, heads, positions, size]`."""
    _, heads, size = sizes_of(call.weights[f"{name}_dense/kernel"])
    batch, *space, _ = call.shape(x)
    y = project(call, x, f"{name}_dense", name=name)
    text = "{}" + ".flatten(1, -2)" * (len(space) > 1) + ".unflatten(-1, {}).transpose(1, 2)"
    shape = (batch, heads, None if space[1:] else space[0], size)
    return call.expression(code(text, y, (heads, size)), y, shape)


def _attend_with_masks(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    parts: list[Value],
    is_causal: bool,
    gives_scores: bool,
) -> tuple[Value, Value]:
    """Written out, since torch's kernel has its own idea of a query that may attend to nothing."""
    shape = (*call.shape(q)[:3], call.shape(k)[2])
    scale = float(f"{1 / math.sqrt(call.shape(q)[3] or 1):.7g}")
    scores = call.expression(code("{} @ {}.transpose(2, 3) * {}", q, k, scale), q, shape)
    parts = [call.op("ExpandDims", x, 1) if call.rank(x) == 3 else x for x in parts]
    parts += [_causal_mask(call, scores)] * is_causal
    rate = call.settings.get("dropout", 0.0)
    # From 3.7, Keras has a second route, which it takes where it can.
    is_direct = call.version.since(3, 7) and not rate and not gives_scores
    mask = reduce(partial(call.op, "LogicalAnd"), parts) if parts else None
    weights = _softmax(call, scores, mask, replaces=is_direct)
    if mask and call.version.since(3, 10) and not is_direct:
        weights = call.op("Mul", weights, call.floats(mask))
    dropped = drop_out(call, weights, rate)
    return call.expression(code("{} @ {}", dropped, v), v, (*shape[:3], call.shape(v)[3])), weights


def _causal_mask(call: Call, scores: Value) -> Value:
    made = code("torch.ones({}.shape[-2:], dtype=torch.bool, device=device).tril()", scores)
    return call.expression(made, scores, call.shape(scores)[-2:], "bool")


def _softmax(call: Call, scores: Value, mask: Value | None, *, replaces: bool) -> Value:
    """Masked scores are replaced or lowered. The gradient differs where a whole row is masked."""
    if mask:
        text = "{}.masked_fill(~{}, {})" if replaces else "{} + ~{} * {}"
        scores = call.expression(code(text, scores, mask, FAR_BELOW), scores)
    return call.op("Softmax", scores)


def _scales(settings: Settings) -> list[str]:
    is_concat = settings.get("score_mode") == "concat"
    return ["scale" * bool(settings["use_scale"]), "concat_score_weight" * is_concat]


@translates("Attention", "AdditiveAttention", weights=_scales)
def attention(
    call: Call,
    inputs: Sequence[Tensor],
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> list[Tensor]:
    query, value, key, *_ = *inputs, inputs[1]
    q, v, k = (call.floats(x.value) for x in (query, value, key))
    scores = _scores(call, q, k)
    parts = [call.op("ExpandDims", value.mask, -2)] if value.mask else []
    if call.settings.get("causal") or use_causal_mask:
        parts.append(_causal_mask(call, scores))
    mask = reduce(partial(call.op, "LogicalAnd"), parts) if parts else None
    weights = _softmax(call, scores, mask, replaces=False)
    if mask and call.version.since(3, 16):
        weights = call.op("Mul", weights, call.floats(mask))
    weights = drop_out(call, weights, call.settings.get("dropout", 0.0))
    y = call.op("BatchMatMul", weights, v, adj_x=False, adj_y=False)
    output = Tensor(call.masked(y, query.mask) if query.mask else y, query.mask)
    return [output, *[Tensor(weights)] * return_attention_scores]


def _scores(call: Call, q: Value, k: Value) -> Value:
    scale, weight = call.weights.get("scale"), call.weights.get("concat_score_weight")
    if call.layer.kind == "Attention" and not weight:
        scores = call.op("BatchMatMul", q, k, adj_x=False, adj_y=True)
        return call.op("Mul", scores, scale) if scale else scores
    pairs = call.op("Add", call.op("ExpandDims", q, -2), call.op("ExpandDims", k, -3))
    terms = call.op("Tanh", call.op("Mul", pairs, scale) if weight and scale else pairs)
    terms = call.op("Mul", terms, scale) if scale and not weight else terms
    scores = call.op("Sum", terms, -1, keep_dims=False)
    return call.op("Mul", scores, weight) if weight else scores
