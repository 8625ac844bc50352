"""Operations on complex tensors, spelled on their real and imaginary parts.

ONNX Runtime has no complex type. torch's exporter holds one as a last axis of two, but has only
some operations for it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fft
from torch.nn import functional as F

from torchport.nn.replacing import Replacements
from torchport_compat.torch_utils.torch_internals import assume

Parts = tuple[Any, Any]


def _parts(z: Any) -> Parts:
    if isinstance(z, Tensor) and z.is_complex():
        real, imaginary = torch.view_as_real(z).unbind(-1)
        return real, imaginary
    return (z.real, z.imag) if isinstance(z, complex) else (z, 0)


def _joined(real: Any, imaginary: Any) -> Tensor:
    like = real if isinstance(real, Tensor) else imaginary
    parts = (x if isinstance(x, Tensor) else torch.full_like(like, x) for x in (real, imaginary))
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(*parts), dim=-1))


def _product(one: Parts, other: Parts) -> Tensor:
    (a, b), (c, d) = one, other
    return _joined(a * c - b * d, a * d + b * c)


def _quotient(one: Parts, other: Parts) -> Tensor:
    c, d = other
    size = c * c + d * d
    return _product(one, (c / size, -d / size))


def _exp(z: Parts) -> Tensor:
    size = z[0].exp()
    return _joined(size * z[1].cos(), size * z[1].sin())


def _angle(z: Parts) -> Tensor:
    """The stock form gives NaN at 0, and so on silence."""
    x, y = z
    within = torch.where(y == 0, 0, y / x.abs()).atan()
    # The angle of a negative number is pi or -pi, by the sign of its zero.
    half_turn = torch.where((y < 0) | (1 / y < 0), -math.pi, math.pi)
    return torch.where(x < 0, half_turn - within, within)


_RULES: dict[str, Callable[..., Tensor]] = {
    "add __add__ __radd__": lambda z, w: _joined(z[0] + w[0], z[1] + w[1]),
    "sub __sub__": lambda z, w: _joined(z[0] - w[0], z[1] - w[1]),
    "__rsub__": lambda z, w: _joined(w[0] - z[0], w[1] - z[1]),
    "mul __mul__ __rmul__": _product,
    "div __truediv__": _quotient,
    "__rtruediv__": lambda z, w: _quotient(w, z),
    "exp": _exp,
    "angle": _angle,
    "conj_physical": lambda z: _joined(z[0], -z[1]),
}
_MOVES = "expand index_select repeat reshape unsqueeze"
_TRANSFORMS = fft.fft, fft.fft2, fft.fftn, fft.ifft, fft.ifft2, fft.ifftn


def _by_rule(function: Any, rule: Callable[..., Tensor], *operands: Any, **options: Any) -> Any:
    is_complex = (x.is_complex() if isinstance(x, Tensor) else type(x) is complex for x in operands)
    if options or not any(is_complex):
        return function(*operands, **options)
    return rule(*map(_parts, operands))


def on_each_part(function: Any, input: Any, *args: Any, **options: Any) -> Any:
    """Call a function that only moves elements, on a tensor that may be complex."""
    if not (isinstance(input, Tensor) and input.is_complex()):
        return function(input, *args, **options)
    return _joined(*(function(part, *args, **options) for part in _parts(input)))


def _pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if value:
        return F.pad(input, pad, mode, value)
    return on_each_part(F.pad, input, pad, mode, value)


def _to(input: Tensor, *args: Any, **options: Any) -> Any:
    dtype = args[0] if len(args) == 1 else options.get("dtype")
    if not (isinstance(dtype, torch.dtype) and dtype.is_complex):
        return input.to(*args, **options)
    parts = (x.to(dtype.to_real()) if isinstance(x, Tensor) else x for x in _parts(input))
    return _joined(*parts)


def _real_transform(function: Any, input: Tensor, s: Any = None, **options: Any) -> Any:
    """Cut or pad the axes here, where a trace would have to know which of the two it is."""
    sizes = [] if s is None or options else list(s)
    if sizes and function is fft.irfftn:
        sizes[-1] = sizes[-1] // 2 + 1
    for axis, size in enumerate(sizes, -len(sizes)):
        if isinstance(input.shape[axis], torch.SymInt):
            padded = _pad(input, [0, 0] * (-1 - axis) + [0, size])
            input = on_each_part(Tensor.index_select, padded, axis, torch.arange(size))
    return _transform(function, input, s, **options)


def _transform(function: Any, input: Tensor, *args: Any, **options: Any) -> Any:
    """torch refuses an empty input, and a trace cannot ask about sizes that values decide."""
    for size in input.shape:
        assume(size > 0)
    return function(input, *args, **options)


def _named(names: str) -> list[Any]:
    pairs = ((owner, name) for name in names.split() for owner in (torch, Tensor))
    return [getattr(owner, name) for owner, name in pairs if hasattr(owner, name)]


COMPLEX_FUNCTIONS: Replacements = {
    **{f: partial(_by_rule, f, rule) for names, rule in _RULES.items() for f in _named(names)},
    **{f: partial(on_each_part, f) for f in _named(_MOVES)},
    **{f: partial(_real_transform, f) for f in (fft.rfftn, fft.irfftn)},
    **{f: partial(_transform, f) for f in _TRANSFORMS},
    F.pad: _pad,
    Tensor.to: _to,
}
