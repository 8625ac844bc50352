"""`TimeDistributed`: a layer applied to each step of a sequence."""

from collections.abc import Callable

from torchport.translation.code import code
from torchport.translation.ir import Value
from torchport.translation.keras.calls import Call, Tensor
from torchport.translation.keras.config import Arguments, KerasLayer
from torchport.translation.keras.layers.reshaping import sliced
from torchport.translation.keras.table import translates

_ON_ANY_RANK = frozenset({"Dense", "Activation", "Embedding", "LeakyReLU", "ReLU", "ELU"})
_MOST_STEPS = 64


@translates("TimeDistributed")
def time_distributed(call: Call, x: Tensor) -> Tensor:
    layer = call.layer.parts["layer"]

    def run(step: Tensor) -> Tensor:
        (output,) = call.model.run(layer, Arguments([step], {}), call.training)
        return output

    if layer.kind in _ON_ANY_RANK:
        y = run(x)
    elif _is_stepwise(call, layer, x.value):
        y = _step_by_step(call, x, run)
    else:
        y = _as_one_batch(call, x, run)
    if call.version.since(3):  # it passes on its input's mask, or from 3.16 none
        return Tensor(y.value, None if call.version.since(3, 16) else x.mask)
    mask = y.mask or x.mask
    while mask and not y.mask and call.rank(mask) > 2:
        mask = call.op("Any", mask, -1, keep_dims=False)
    return Tensor(y.value, mask)


def _is_stepwise(call: Call, layer: KerasLayer, x: Value) -> bool:
    """Whether batch norms take their statistics from each step apart, as they do in Keras 3."""
    has_norms = any("BatchNorm" in inner.kind and inner.trainable for inner in layer.walk())
    if not (has_norms and call.version.since(3)) or call.training is False:
        return False
    if 0 < (call.shape(x)[1] or 0) <= _MOST_STEPS:
        return True
    call.warn(
        f"In training, the batch norms in {call.layer.name!r:.80} take their statistics from all "
        "steps together. Keras 3 took them from each step apart."
    )
    return False


def _step_by_step(call: Call, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
    steps = (sliced(call, x.value, [slice(None), t]) for t in range(call.shape(x.value)[1] or 0))
    return Tensor(call.op("Pack", *(run(Tensor(step)).value for step in steps), axis=1))


def _as_one_batch(call: Call, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
    leading = call.shape(x.value)[:2]

    def joined(value: Value) -> Value:
        return call.expression(
            code("{}.flatten(0, 1)", value), value, (None, *call.shape(value)[2:])
        )

    def split(value: Value) -> Value:
        made = code("{}.unflatten(0, {}.shape[:2])", value, x.value)
        return call.expression(made, value, value.shape and (*leading, *value.shape[1:]))

    inner_mask = joined(x.mask) if x.mask and call.rank(x.mask) > 2 else None
    y = run(Tensor(joined(x.value), inner_mask))
    return Tensor(split(y.value), y.mask and split(y.mask))
