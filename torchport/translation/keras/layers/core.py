"""Dense layers, embeddings, and the layers that make masks."""

import math
import re
from collections.abc import Sequence

from torchport.translation.code import call as written
from torchport.translation.code import code
from torchport.translation.ir import Value, constant
from torchport.translation.keras.calls import Call, Tensor, sizes_of
from torchport.translation.keras.layers.activations import activate
from torchport.translation.keras.table import translates, with_bias
from torchport.translation.layers import Source
from torchport.translation.lowering.table import Unsupported
from torchport_compat.mapping.transforms import TRANSPOSE, reshape


@translates("Dense", weights=with_bias("kernel"), keeps_mask=True)
def dense(call: Call, x: Tensor) -> Tensor:
    if call.settings["units"] != sizes_of(call.weights["kernel"])[1]:
        raise Unsupported("its kernel does not have the width that its settings give")
    return activate(call, project(call, x.value))


def project(call: Call, x: Value, group: str = "", inputs: int = 1, name: str = "") -> Value:
    """A dense layer. The first `inputs` axes of its kernel are taken as one, and so is the rest."""
    kernel, bias = (call.weights.get(f"{group}/{key}".lstrip("/")) for key in ("kernel", "bias"))
    assert kernel is not None
    sizes = sizes_of(kernel)
    given, made = math.prod(sizes[:inputs]), math.prod(sizes[inputs:])
    weights = {"weight": Source(kernel, (*reshape(sizes, (given, made)), TRANSPOSE))}
    if bias is not None:
        weights["bias"] = Source(bias, reshape(sizes_of(bias), (made,)))
    options = {} if bias else {"bias": False}
    module = call.module(written("nn.Dense", given, made, **options), weights, name)
    return call.apply(module, call.floats(x), x.shape and (*x.shape[:-1], made))


@translates("EinsumDense", weights=lambda s: ["kernel", "bias" * bool(s["bias_axes"])])
def einsum_dense(call: Call, x: Tensor) -> Tensor:
    equation, kernel = call.settings["equation"], call.weights["kernel"]
    call.settings.ignore("output_shape")
    y = einsum(call, equation, [call.floats(x.value), kernel])
    if bias := call.weights.get("bias"):
        y = call.op("Add", y, bias)  # Keras gives it the axes of size 1 that it needs
    return activate(call, y)


def einsum(call: Call, equation: str, factors: Sequence[Value]) -> Value:
    """The product that an equation with an explicit result describes."""
    terms, _, result = equation.replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Sequence[int | None]] = {".": ()}
    for term, factor in zip(terms.split(","), factors, strict=True):
        shape = list(call.shape(factor))
        for letter in term:
            count = call.rank(factor) - len(term) + 1 if letter == "." else 1
            if not any(sizes.get(letter, ())):
                sizes[letter] = shape[:count]
            del shape[:count]
    if not re.fullmatch(r"[a-zA-Z.]*", result):
        raise Unsupported("its equation has no explicit result")
    made = tuple(size for letter in result for size in sizes[letter])
    return call.op("Einsum", *factors, shape=made, equation=equation)


@translates("Embedding", weights=lambda _: ["embeddings"])
def embedding(call: Call, x: Tensor) -> Tensor:
    call.settings.ignore("input_dim", "output_dim", "input_length")
    table, ids = call.weights["embeddings"], x.value
    rows, width = sizes_of(table)
    module = call.module(written("torch.nn.Embedding", rows, width), {"weight": table})
    indices = ids if ids.dtype in ("int32", "int64") else call.cast(ids, "int64")
    shape = ids.shape and (*ids.shape, width)
    y = call.expression(code("{}({})", module, indices), table, shape)
    is_masking = call.settings["mask_zero"]
    return Tensor(
        y, call.op("NotEqual", ids, constant(0, ids.dtype), dtype="bool") if is_masking else None
    )


@translates("Masking")
def masking(call: Call, x: Tensor) -> Tensor:
    y, padding = call.floats(x.value), float(call.settings["mask_value"])
    mask = call.op("Any", call.op("NotEqual", y, padding, dtype="bool"), -1, keep_dims=False)
    return Tensor(call.masked(y, mask), mask)


@translates("Identity", "Layer", keeps_mask=lambda version: version.since(3))
@translates("ActivityRegularization", keeps_mask=True)
def identity(call: Call, x: Tensor) -> Value:
    call.settings.ignore("l1", "l2")
    return x.value
