"""Special functions, from their series and continued fractions."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from torchport.export.algorithms.basics import doubled, exact, repeat, repeat_while, take
from torchport.nn.replacing import Replacements

_SHIFT = 10  # from here on, `_TERMS` terms of an expansion in Bernoulli numbers are exact
_TERMS = 7
_BESSEL_SPLIT = 20  # around here, both series need about twice this many terms
_MOST_TERMS = 100_000  # an incomplete gamma function needs about 8 sqrt(a)
_PRECISION = 1e-15


@cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -Fraction(earlier, n + 1) if n else Fraction(1)


def _expansion(z: Tensor, divisor: Callable[[int], int]) -> Tensor:
    """The sum of `bernoulli(n) / divisor(n) / z**n` over n = 2, 4, 6, ..."""
    total, square = exact(0), z * z
    for n in range(2 * _TERMS, 0, -2):
        total = (total + exact(float(_bernoulli(n) / divisor(n)))) / square
    return total


def _first_terms(term: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    """The sum of `term(z + k)` for k below `_SHIFT`."""
    return repeat(lambda k, total: [total + term(z + k)], [torch.zeros_like(z)], _SHIFT)[0]


def _lgamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    logs, z = _first_terms(Tensor.log, z), z + _SHIFT
    y = (z - 0.5) * z.log() - z + exact(math.log(2 * math.pi) / 2) - logs
    y = y + z * _expansion(z, lambda n: n * (n - 1))
    reflected = exact(math.log(math.pi)) - _angle(x).sin().log() - y
    return torch.where(x.abs() == math.inf, math.inf, torch.where(x < 0, reflected, y))


def _digamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    inverses, z = _first_terms(Tensor.reciprocal, z), z + _SHIFT
    y = z.log() - 0.5 / z - _expansion(z, lambda n: n) - inverses
    cotangent = (_angle(x) + exact(math.pi / 2)).sin() / _angle(x).sin()
    reflected = torch.where(x == x.floor(), math.nan, y - exact(math.pi) * cotangent)
    return torch.where(x < 0, reflected, y)


def _angle(x: Tensor) -> Tensor:
    return exact(math.pi) * (x - x.floor())


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    # The terms below 0 are the difference of two sums over positive numbers.
    s, q = torch.broadcast_tensors(s, q)
    part = torch.where(q < 0, q - q.floor(), q)
    above, near, far = _power_sum(s, torch.stack([part, 1 - part, 1 - q])).unbind()
    sign = torch.where(s == s.floor(), 1 - 2 * (s - 2 * (s / 2).floor()), math.nan)
    y = torch.where(q < 0, above + sign * (near - far), above)
    y = torch.where((s == 1) | ((q <= 0) & (q == q.floor())), math.inf, y)
    return torch.where(s < 1, math.nan, y)


def _power_sum(s: Tensor, q: Tensor) -> Tensor:
    """The sum of `(q + k) ** -s` over all k from 0, by the Euler-Maclaurin formula."""
    z, orders = q + _SHIFT, range(2, 2 * _TERMS + 1, 2)
    weights = exact([float(_bernoulli(n) / math.factorial(n)) for n in orders])

    def correct(k: Tensor, total: Tensor, derivative: Tensor) -> list[Tensor]:
        following = derivative * (s + 2 * k + 1) / z * (s + 2 * k + 2) / z
        return [total + take(weights, 0, k) * derivative, following]

    power, first = z**-s, _first_terms(lambda x: x**-s, q)
    estimate = first + z ** (1 - s) / (s - 1) + power / 2
    return repeat(correct, [estimate, power * s / z], _TERMS)[0]


def _polygamma(n: int, input: Tensor) -> Tensor:
    x = doubled(input)
    y = exact((-1) ** (n + 1) * math.gamma(n + 1)) * _zeta(exact(n + 1), x) if n else _digamma(x)
    return y.to(_result_type(input))


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """`exp(-|x|) I(x)` of order 0 or 1: the power series near 0, and the asymptotic one beyond."""
    z = x.abs()
    is_near = z < _BESSEL_SPLIT

    def add(index: Tensor, term: Tensor, total: Tensor) -> list[Tensor]:
        k = index.double() + 1
        near, far = z * z / (4 * k * (k + order)), ((2 * k - 1) ** 2 - 4 * order) / (8 * k * z)
        term = term * torch.where(is_near, near, far)
        return [term, total + term]

    power = (-z).exp() * z / 2 if order else (-z).exp()
    first = torch.where(is_near, power, 1 / (exact(2 * math.pi) * z).sqrt())
    total = repeat(add, [first, first], 2 * _BESSEL_SPLIT)[1]
    return torch.where(x < 0, -total, total) if order else total


def _bessel(order: int, x: Tensor) -> Tensor:
    return _scaled_bessel(order, x) * x.abs().exp()


def _incomplete_gammas(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The regularized lower and upper functions. The smaller is computed, to keep its precision."""
    log_gamma, (a, x) = _lgamma(a), torch.broadcast_tensors(a, x)
    factor = (a * x.log() - x - log_gamma).exp()
    factor = torch.where((a == math.inf) ^ (x == math.inf), 0, factor)
    is_low, matters = x < a + 1, factor > 0
    series = _gamma_series(a.abs(), torch.where(is_low & matters, x, 0))
    fraction = _gamma_fraction(a, x, ~is_low & matters & (a > 0))
    part = torch.where(matters, factor * torch.where(is_low, series, fraction), factor)
    is_lost = (a > 1e12) & ((x / a - 1).abs() < 1e-3)  # the factor's exponent is all rounding
    part = torch.where((a >= 0) & (x >= 0) & ~is_lost, part, math.nan)
    is_low = is_low & (a != 0)
    return torch.where(is_low, part, 1 - part), torch.where(is_low, 1 - part, part)


def _gamma_series(a: Tensor, x: Tensor) -> Tensor:
    """The sum of `x**k / (a (a + 1) ... (a + k))`."""

    def add(k: Tensor, term: Tensor, total: Tensor) -> list[Tensor]:
        term = term * x / (a + (k + 1))
        return [term > exact(_PRECISION) * total, term, total + term]

    term, total = repeat_while(add, [1 / a, 1 / a], _MOST_TERMS)
    return torch.where(term > exact(_PRECISION) * total, math.nan, total)


def _gamma_fraction(a: Tensor, x: Tensor, wanted: Tensor) -> Tensor:
    """Legendre's continued fraction, summed as the differences between its convergents."""
    first = x + 1 - a

    def add(index: Tensor, ratio: Tensor, term: Tensor, total: Tensor) -> list[Tensor]:
        k = index.double() + 1
        correction = k * (k - a) * ratio
        ratio = 1 / (first + 2 * k - correction)
        term = term * correction * ratio
        return [wanted & (term.abs() > exact(_PRECISION) * total), ratio, term, total + term]

    _, term, total = repeat_while(add, [1 / first] * 3, _MOST_TERMS)
    return torch.where(term.abs() > exact(_PRECISION) * total, math.nan, total)


def _inverse_erf(y: Tensor, rest: Tensor) -> Tensor:
    """The inverse of erf. `rest` is `1 - |y|`, given apart because the tails need its precision."""
    # Winitzki's approximation is the start for Halley's method.
    shape, slope = 8 * (math.pi - 3) / (3 * math.pi * (4 - math.pi)), exact(2 / math.sqrt(math.pi))
    log = -(rest * (2 - rest)).log() / shape
    middle = 2 / (math.pi * shape) - log * (shape / 2)
    is_central, linear = rest > 0.5, y.abs() / slope
    start = torch.where(is_central, linear, ((middle * middle + log).sqrt() - middle).sqrt())

    def refine(_: Tensor, x: Tensor) -> list[Tensor]:
        erf, erfc = _incomplete_gammas(exact(0.5), x * x)  # ONNX Runtime's Erf is only float32
        step = torch.where(is_central, erf - y.abs(), rest - erfc) / (slope * (-x * x).exp())
        return [x - step / (1 + x * step)]

    x = torch.where(linear < 1e-8, linear, repeat(refine, [start], 3)[0])
    x = torch.where(rest == 0, math.inf, x)
    return torch.where(y < 0, -x, x)


def _ndtri(p: Tensor) -> Tensor:
    return exact(math.sqrt(2)) * _inverse_erf(2 * p - 1, 2 * p.minimum(1 - p))


def _result_type(*operands: Any) -> torch.dtype:
    dtype = torch.result_type(operands[0], operands[-1])
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _in_float64(function: Callable[..., Tensor], *operands: Any, **named: Any) -> Tensor:
    operands = (*operands, *named.values())
    return function(*map(doubled, operands)).to(_result_type(*operands))


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "digamma psi": _digamma,
    "erfinv": lambda y: _inverse_erf(y, 1 - y.abs()),
    "i0": partial(_bessel, 0),
    "i0e": partial(_scaled_bessel, 0),
    "i1": partial(_bessel, 1),
    "i1e": partial(_scaled_bessel, 1),
    "igamma gammainc": lambda a, x: _incomplete_gammas(a, x)[0],
    "igammac gammaincc": lambda a, x: _incomplete_gammas(a, x)[1],
    "lgamma gammaln": _lgamma,
    "ndtri": _ndtri,
    "zeta": _zeta,
}
SPECIAL: Replacements = {
    **{
        getattr(owner, name): partial(_in_float64, function)
        for names, function in _FUNCTIONS.items()
        for name in names.split()
        for owner in (torch, torch.special, Tensor)
        if hasattr(owner, name)
    },
    torch.polygamma: _polygamma,
    torch.special.polygamma: _polygamma,
}
