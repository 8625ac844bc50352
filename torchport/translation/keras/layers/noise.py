"""Dropout and noise, which act in training only."""

import math

from torchport.translation.code import Code, code
from torchport.translation.code import call as written
from torchport.translation.ir import Value, constant
from torchport.translation.keras.calls import Call, Tensor
from torchport.translation.keras.table import translates
from torchport.translation.lifting.layout import channels_last
from torchport.translation.lowering.operands import number
from torchport.translation.lowering.table import Unsupported
from torchport.translation.normalize.sizes import pack


@translates("Dropout", keeps_mask=True)
def dropout(call: Call, x: Tensor) -> Value:
    return drop_out(call, x.value, call.settings["rate"], call.settings.get("noise_shape"))


def drop_out(
    call: Call, x: Value, rate: float, mask_shape: list[int | None] | None = None
) -> Value:
    """Dropout in the call's mode. A None in the mask's shape is the input's size."""
    if not 0 < rate < 1 or call.training is False:
        return x
    if mask_shape == [None, 1, 1, 1] and not call.training:
        return _drop_examples(call, x, rate)
    sizes = [
        call.size(x, axis) if size is None else constant(int(size))
        for axis, size in enumerate(mask_shape or ())
    ]
    shape = [pack(sizes, call.scope)] if sizes else []
    return call.op("Dropout", x, float(rate), *shape, always=bool(call.training))


def _drop_examples(call: Call, x: Value, rate: float) -> Value:
    """Stochastic depth. As a layer, it lets blocks of one class have different rates."""
    module, batch = call.module(written("torch.nn.Dropout", rate)), number(call.size(x, 0))
    kept = code("{}(torch.ones({}, 1, 1, 1, device=device))", module, batch)
    factor = call.expression(kept, x, (call.shape(x, 4)[0], 1, 1, 1))
    return call.op("Mul", x, channels_last(factor, 4))


@translates(*(f"SpatialDropout{axes}D" for axes in (1, 2, 3)), keeps_mask=True)
def spatial_dropout(call: Call, x: Tensor) -> Value:
    call.settings.ignore("noise_shape", "data_format")
    axes, rate = int(call.layer.kind[-2]), call.settings["rate"]
    if call.training is False or not rate:
        return x.value

    def run(x: Value) -> Value:
        if call.training:
            return call.expression(written(f"F.dropout{axes}d", x, rate), x)
        return call.apply(call.module(written(f"torch.nn.Dropout{axes}d", rate)), x)

    return call.on_channels(x.value, axes + 2, run)


@translates("AlphaDropout", keeps_mask=True)
def alpha_dropout(call: Call, x: Tensor) -> Value:
    if call.settings.get("noise_shape"):
        raise Unsupported("it has a noise_shape")
    noisy = written("F.alpha_dropout", x.value, call.settings["rate"], training=True)
    return _in_training(call, noisy, x.value)


@translates("GaussianNoise", keeps_mask=True)
def gaussian_noise(call: Call, x: Tensor) -> Value:
    text = "{0} + {1} * torch.randn({0}.shape, device=device)"
    return _in_training(call, code(text, x.value, float(call.settings["stddev"])), x.value)


@translates("GaussianDropout", keeps_mask=True)
def gaussian_dropout(call: Call, x: Tensor) -> Value:
    rate, text = call.settings["rate"], "{0} * (1 + {1} * torch.randn({0}.shape, device=device))"
    deviation = float(f"{math.sqrt(rate / (1 - rate)):.7g}")
    return _in_training(call, code(text, x.value, deviation), x.value)


def _in_training(call: Call, noisy: Code, x: Value) -> Value:
    if call.training is None:
        return call.expression(code("{} if self.training else {}", noisy, x), x)
    return call.expression(noisy, x) if call.training else x
