"""The bits of numbers, found by arithmetic. Every NaN has the bits of the usual one."""

import math

import torch
from torch import Tensor

from torchport import ops
from torchport.export.algorithms.basics import exact
from torchport.export.errors import no_operator
from torchport.nn.replacing import Replacements


def _bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.is_complex() or dtype.is_complex:
        raise no_operator("a bitcast of complex numbers")
    old, new, bits = 8 * x.element_size(), 8 * dtype.itemsize, _to_bits(x)
    if new < old:
        bits = torch.stack([bits // 2**shift for shift in range(0, old, new)], -1)
    elif new > old:
        *lower, bits = bits.unbind(-1)
        for part in reversed(lower):
            bits = bits * 2**old + part % 2**old
    return _from_bits(bits, dtype)


def _nextafter(input: Tensor, other: Tensor) -> Tensor:
    dtype = torch.result_type(input, other)
    x, y = input.to(dtype).double(), other.to(dtype).double()
    # The bits of a float's magnitude count upwards from 0.
    is_outwards = (x == 0) | ((y > x) == (x > 0))
    bits = _to_bits(x.abs().to(dtype)) + torch.where(is_outwards, 1, -1)
    size = _from_bits(bits, dtype).double()
    moved = torch.where(torch.where(x == 0, y, x) < 0, -size, size)
    return torch.where(x == y, y, torch.where(x.isnan() | y.isnan(), math.nan, moved)).to(dtype)


def _layout(dtype: torch.dtype) -> tuple[int, int]:
    """A float's number of fraction bits, and the bias of its exponent."""
    info = torch.finfo(dtype)
    return -round(math.log2(info.eps)), 1 - round(math.log2(info.tiny))


def _to_bits(x: Tensor) -> Tensor:
    """The bits as an int64, in two's complement."""
    if not x.is_floating_point():
        return x.long()
    (digits, bias), wide = _layout(x.dtype), x.double()
    size = wide.abs()
    # The logarithm is rounded, so the nearest exponent may be one too high.
    exponent = (size.log() / math.log(2) + 0.5).floor().clamp(1 - bias, bias)
    exponent = (exponent - (size < exact(2) ** exponent).double()).clamp(1 - bias, bias)
    significand = (size / exact(2) ** exponent * 2.0**digits).long()
    bits: Tensor = (exponent.long() + (bias - 1)) * 2**digits + significand
    infinity = (2 * bias + 1) * 2**digits
    bits = torch.where(size == math.inf, infinity, bits)
    bits = torch.where(size.isnan(), infinity + 2 ** (digits - 1), bits)
    is_negative = (wide < 0) | (1 / wide < 0)
    return bits + is_negative.long() * (-1 << (8 * x.element_size() - 1))


def _from_bits(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """The number whose bits are the lowest of these."""
    if not dtype.is_floating_point:
        return bits.to(dtype)
    digits, bias = _layout(dtype)
    fraction, higher = (bits % 2**digits).double() / 2.0**digits, bits // 2**digits
    exponent, sign = higher % (2 * bias + 2), higher // (2 * bias + 2) % 2
    power = exact(2) ** (exponent.clamp(min=1) - bias).double()
    size: Tensor = (fraction + (exponent > 0).double()) * power
    size = torch.where((exponent > 2 * bias) & (fraction > 0), math.nan, size)
    return (size * torch.where(sign > 0, -1, 1).double()).to(dtype)


BITS: Replacements = {
    ops.bitcast: _bitcast,
    torch.nextafter: _nextafter,
    Tensor.nextafter: _nextafter,
}
