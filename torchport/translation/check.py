"""The self-check: a program with layers against the plain one, in outputs and gradients.

It shows that the lifts changed nothing. It cannot show that the op table is TensorFlow's.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torchport.translation.examples import draw, guesses
from torchport.translation.ir import Program, Value
from torchport.translation.layers import Source
from torchport.translation.weights import laid_out
from torchport_compat.mapping.trace import module_tensors
from torchport_compat.torch_utils.state import preserve_state
from torchport_compat.torch_utils.torch_internals import BatchNormBase

OUTPUT_TOLERANCE = 1e-4  # of the largest output, or of 1
GRADIENT_TOLERANCE = 1e-2  # of the gradient's norm: rounding can switch a ReLU on or off
_MOST_ELEMENTS = 2**28  # in one tensor
_SPARE_CALLS = 200_000  # random inputs can keep a loop from ending


class Subject(NamedTuple):
    """A module to run, and what fills its parameters.

    Attributes:
        modes: The submodules that must stay in the mode in which the graph was saved.
    """

    module: nn.Module
    sources: Mapping[str, list[Source]]
    modes: Mapping[str, bool]


@dataclass(frozen=True)
class Check:
    """What the self-check showed.

    Attributes:
        passed: Whether the two agree, or None if they could not be compared.
        shapes: The shapes of the inputs in each run.
        outputs: The largest difference of an output, relative to the larger of 1 and its values.
        gradients: The largest difference of a gradient, relative to its norm.
        reason: What went wrong, if anything did.
        claim: What was compared with what.
    """

    passed: bool | None
    shapes: tuple[tuple[tuple[int, ...], ...], ...] = ()
    outputs: float = 0.0
    gradients: float = 0.0
    reason: str = ""
    claim: str = "the layers agree with an op-by-op translation"

    def __str__(self) -> str:
        if self.passed is None:
            return f"The self-check did not run: {self.reason}."
        if not self.passed:
            return f"The self-check failed: {self.reason}."
        sizes = "two sizes" if len(set(self.shapes)) > 1 else "one size"
        return (
            f"Self-check: {self.claim} at {sizes}, within "
            f"{self.outputs:.0e} in outputs and {self.gradients:.0e} in gradients."
        )


class _Run(NamedTuple):
    inputs: list[Tensor]
    training: bool
    outputs: list[Tensor]
    gradients: dict[Any, Tensor]  # by the index of an input, or the name of a parameter


class Reference:
    """What the plain program gives: in evaluation at one size, and in training at another."""

    def __init__(
        self, program: Program, inputs: Sequence[Value], make_plain: Callable[[], Subject]
    ) -> None:
        self.reason = ""
        self._make_plain, plain = make_plain, make_plain()
        self._runs: list[_Run] = []
        self._calls = _SPARE_CALLS + 100 * len(program.ops)
        self._names = {parts[0].value: name for name, parts in plain.sources.items()}
        self._sources = plain.sources
        shapes: Any = (x.shape or () for op in program.ops for x in op.outputs)
        self._is_too_large = any(math.prod(n or 1 for n in x) > _MOST_ELEMENTS for x in shapes)
        if self._is_too_large:
            self.reason = f"a tensor has over {_MOST_ELEMENTS:,} elements"
            return
        for guess in guesses(program, inputs):
            try:
                self._runs = [_run(plain, draw(program, inputs, guess, 0), False, self._calls)]
                if not any(y.isfinite().any() for y in self._runs[0].outputs):
                    self._runs = []
                    raise ValueError("no output is finite")
            except Exception as error:
                self.reason = self.reason or f"no guessed inputs fit the graph ({_brief(error)})"
                if isinstance(error, TimeoutError | MemoryError):
                    break
                continue
            for turn in (1, 0):  # a graph may fit just one size
                try:
                    self._runs.append(
                        _run(plain, draw(program, inputs, guess, turn), True, self._calls)
                    )
                    break
                except Exception:
                    continue
            self.reason = ""
            break

    def compare(self, make: Callable[[], Subject]) -> Check:
        """Run another module of the same function."""
        if self._is_too_large:
            return Check(None, reason=self.reason)
        try:
            worst = self._errors(make(), self._runs)
        except Exception as error:
            return Check(False, reason=f"they raised {_brief(error)}")
        if not self._runs:
            return Check(None, reason=self.reason)
        if worst[0] <= OUTPUT_TOLERANCE and worst[1] > GRADIENT_TOLERANCE:
            with suppress(Exception):  # not all source runs in float64
                worst = worst[0], self._errors_in_float64(make)[1]
        shapes = tuple(tuple(tuple(x.shape) for x in run.inputs) for run in self._runs)
        passed = worst[0] <= OUTPUT_TOLERANCE and worst[1] <= GRADIENT_TOLERANCE
        reason = f"outputs differ by {worst[0]:.1e} and gradients by {worst[1]:.1e}"
        return Check(passed, shapes, *worst, "" if passed else reason)

    def _errors(self, subject: Subject, runs: Sequence[_Run]) -> tuple[float, float]:
        """The largest difference of an output, and of a gradient."""
        outputs, gradients = [0.0], [0.0]
        for expected in runs:
            run = _run(subject, expected.inputs, expected.training, self._calls)
            outputs += map(_output_error, run.outputs, expected.outputs)
            gradients += self._gradient_errors(subject, run, expected)
        return max(outputs), max(gradients)

    def _errors_in_float64(self, make: Callable[[], Subject]) -> tuple[float, float]:
        """A wrong gradient stays wrong, but the ReLUs that rounding switched now agree."""
        plain, subject, runs = self._make_plain(), make(), []
        plain.module.double()
        subject.module.double()
        for run in self._runs:
            inputs = [x.double() if x.is_floating_point() else x for x in run.inputs]
            runs.append(_run(plain, inputs, run.training, self._calls))
        return self._errors(subject, runs)

    def _gradient_errors(self, subject: Subject, run: _Run, expected: _Run) -> list[float]:
        pairs = [(run.gradients[k], x) for k, x in expected.gradients.items() if isinstance(k, int)]
        for name, parts in subject.sources.items():
            theirs = {x.value: expected.gradients.get(self._names.get(x.value)) for x in parts}
            if name in run.gradients and all(x is not None for x in theirs.values()):
                ours = run.gradients[name]
                # A Keras model has its layers from the start, so both sides have one layout.
                is_laid_out = self._sources[self._names[parts[0].value]] == parts
                own = [Source(parts[0].value)] if is_laid_out else parts
                pairs.append((ours, laid_out(own, theirs.__getitem__, ours)))  # type: ignore[arg-type]
        pairs = [(ours, theirs) for ours, theirs in pairs if theirs.isfinite().all()]
        # A gradient that is zero but for rounding, as a bias's before a norm, has no scale.
        floor = 1e-3 * max([1e-6, *(float(theirs.norm()) for _, theirs in pairs)])
        return [_finite((a - b).norm()) / max(float(b.norm()), floor) for a, b in pairs]


class _Steady(TorchFunctionMode):
    """Dropout as a factor that shows its rate, since no two layouts draw the same mask."""

    def __init__(self, calls: int) -> None:
        super().__init__()
        self._calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls -= 1
        if self._calls < 0:
            raise TimeoutError("a loop does not end on random inputs")
        kwargs = dict(kwargs or {})
        if func is F.dropout:
            return args[0] * (1 - kwargs["p"] / 8 * kwargs["training"])
        if func is F.scaled_dot_product_attention:
            factor = 1 - kwargs.pop("dropout_p", 0.0) / 8
            return func(*args, **kwargs) * factor
        return func(*args, **kwargs)


def _run(subject: Subject, inputs: list[Tensor], training: bool, calls: int) -> _Run:
    module = subject.module.train(training)
    for path, mode in subject.modes.items():
        module.get_submodule(path).train(mode)
    for layer in module.modules():
        if isinstance(layer, BatchNormBase):
            layer.momentum = 0.0  # the plain program leaves its moving statistics alone
    # A network may assign to its buffers, and a run on a wrong guess must leave no trace.
    with torch.inference_mode(False), preserve_state(module, weights=False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        given = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        with _Steady(calls):
            result = module(*given)
        outputs = list(result) if isinstance(result, tuple) else [result]
        leaves: dict[Any, Tensor] = {**dict(enumerate(given)), **module_tensors(module)}
        leaves = {key: leaf for key, leaf in leaves.items() if leaf.requires_grad}
        torch.default_generator.manual_seed(0)
        terms = [(y * torch.randn(y.shape)).sum().real for y in outputs if y.requires_grad]
        found = (
            torch.autograd.grad(terms, list(leaves.values()), materialize_grads=True)
            if terms
            else [torch.zeros_like(leaf) for leaf in leaves.values()]
        )
    return _Run(
        inputs, training, [y.detach() for y in outputs], dict(zip(leaves, found, strict=True))
    )


def _output_error(ours: Tensor, theirs: Tensor) -> float:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        raise ValueError(
            f"{ours.dtype} {list(ours.shape)}, not {theirs.dtype} {list(theirs.shape)}"
        )
    if not (theirs.is_floating_point() or theirs.is_complex()):
        share = float((ours != theirs).float().mean()) if theirs.numel() else 0.0
        return share if share > 0.02 else 0.0  # rounding can tip a close argmax
    known = theirs.isfinite()
    if not known.any():
        return 0.0
    return _finite((ours - theirs)[known].abs().max()) / max(1.0, float(theirs[known].abs().max()))


def _finite(error: Tensor) -> float:
    return float(error.nan_to_num(nan=torch.inf, posinf=torch.inf))


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"
