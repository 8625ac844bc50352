"""Holding a written ONNX file to the module, in ONNX Runtime and at several sizes."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor

from torchport.export.axes import Axis, Size, fixed_remedy, resized
from torchport.export.errors import ExportError, root_cause
from torchport.export.flat_model import FlatModel
from torchport.export.quantizers import activation_quantizers
from torchport.export.rounding_check import GridKey, expose_codes, taking_codes
from torchport_compat.errors import TorchportWarning

Tensors = dict[str, Tensor]

# A size at which forward changes course is tried only if the input stays under this many values.
_MAX_PROBE_VALUES = 2**22
_ON_EXAMPLES = "on the example inputs"
_COMPARABLE = 10  # rounding is blamed for a difference of up to this many times torch's own
_SUSPECT = 100  # and suspected up to this, since the ratio of two rounding errors varies widely
_DRAWS = 4


class _RoundingError(ExportError):
    """A difference that may be due to rounding."""


class Checker:
    """Runs an ONNX file and its module side by side. Any disagreement is an `ExportError`.

    Attributes:
        difference: The largest so far, relative to the output's largest value if that is over 1.
        clipping: The same between this processor's fast integer kernels and its exact ones.
    """

    def __init__(
        self, path: Path, model: FlatModel, shapes: Mapping[str, Sequence[Size]], tolerance: float
    ) -> None:
        self.difference = self.clipping = 0.0
        self._model, self._shapes, self._tolerance = model, shapes, tolerance
        self._session = _open(path)
        self._random: set[str] = set()
        self._grids: list[GridKey] = []
        if activation_quantizers(model):
            probe = path.with_name(f"{path.name}.probe")
            self._grids = expose_codes(path, probe)
            self._probe = _start(probe, exact_integers=True)

    def check_example(self) -> None:
        """Compare the outputs on the example inputs."""
        examples = self._model.examples
        first, second = self._run_module(examples), self._run_module(examples)
        self._random = {name for name in first if _difference(first[name], second[name]) > 1e-6}
        if self._random:
            warnings.warn(
                f"The outputs {sorted(self._random)} are random even in evaluation mode, so only "
                "their shapes were checked.",
                TorchportWarning,
                stacklevel=4,
            )
        self._compare(examples, first, _ON_EXAMPLES)

    def check_axis(self, axis: Axis, others: Sequence[Axis], branch_sizes: Collection[int]) -> None:
        """Compare at a second size of `axis`, and at the edge cases that the module accepts."""
        name, position = axis.places[0]
        example = self._model.examples[name]
        size = example.shape[position]
        failure = None
        # Many networks take only some sizes: multiples of their strides, or up to a maximum.
        for second in (size + 1, 2 * size, size + 32, size - 1, size // 2):
            if second and (failure := self._try({axis: second})) is None:
                break
        else:
            doubled = {
                each: 2 * self._model.examples[each.places[0][0]].shape[each.places[0][1]]
                for each in (axis, *others)
            }
            if failure and self._try(doubled):
                raise ExportError(
                    f"The module fails when {axis} is not {size}. {root_cause(failure)}. "
                    + fixed_remedy(axis)
                ) from failure
        for edge in sorted({1, *branch_sizes} - {size}):
            if example.numel() // size * edge <= max(_MAX_PROBE_VALUES, example.numel()):
                self._try({axis: edge})

    def _try(self, sizes: Mapping[Axis, int]) -> Exception | None:
        """Compare at these sizes, or return the error with which the module refuses them."""
        # Made-up values may happen to amplify rounding, as a nearly silent bin of a spectrum does.
        for _ in range(_DRAWS - 1):
            with suppress(_RoundingError):
                return self._try_once(sizes)
        return self._try_once(sizes)

    def _try_once(self, sizes: Mapping[Axis, int]) -> Exception | None:
        places = {place: size for axis, size in sizes.items() for place in axis.places}
        failure = None
        for vary in (True, False):
            inputs = resized(self._model.examples, places, vary=vary)
            try:
                expected = self._run_module(inputs)
            except Exception as error:
                failure = error
                continue
            if 1 in sizes.values() and self._broadcasts(inputs, expected):
                return ExportError("A size of 1 was broadcast to another")
            where = " and ".join(f"{axis} is {size}" for axis, size in sizes.items())
            self._compare(inputs, expected, f"when {where}")
            return None
        return failure

    def _broadcasts(self, inputs: Tensors, outputs: Tensors) -> bool:
        """Whether the module accepted a size of 1 only by accident, as a U-Net's additions do."""
        same_rank = {n: t for n, t in outputs.items() if t.dim() == len(self._shapes[n])}
        return bool(misdeclared(self._shapes, inputs | same_rank))

    def _run_module(self, inputs: Tensors) -> Tensors:
        with warnings.catch_warnings(action="ignore"):
            outputs = self._model(*(tensor.clone() for tensor in inputs.values()))
        return dict(zip(self._model.output_names, outputs, strict=True))

    def _compare(self, inputs: Tensors, expected: Tensors, where: str) -> None:
        arrays = _run(self._session, inputs, where)
        actual = {name: torch.tensor(array) for name, array in zip(expected, arrays, strict=True)}
        pairs = [(expected[name], actual[name]) for name in expected]
        if self._grids:
            arrays = _run(self._probe, inputs, where)
            with taking_codes(self._model, self._grids, arrays[len(expected) :]):
                guided = self._run_module(inputs).values()
            pairs = list(zip(guided, map(torch.tensor, arrays), strict=False))
            for name, (_, exact) in zip(expected, pairs, strict=True):
                if name not in self._random and exact.is_floating_point():
                    self.clipping = max(self.clipping, _difference(exact, actual[name]))
        for name, pair in zip(expected, pairs, strict=True):
            self._compare_output(name, *pair, where, inputs)
        for name in expected:
            if name not in self._random:
                found = _difference(expected[name], actual[name].reshape(expected[name].shape))
                self.difference = max(self.difference, found)
        actual = inputs | actual
        if wrong := misdeclared(self._shapes, actual):
            raise ExportError(
                f"The shape of {wrong[0]!r} is declared as {self._shapes[wrong[0]]}, but is "
                f"{list(actual[wrong[0]].shape)} {where}."
            )

    def _compare_output(
        self, name: str, expected: Tensor, actual: Tensor, where: str, inputs: Tensors
    ) -> None:
        # squeeze() drops a dynamic axis of size 1 in torch, and keeps it in ONNX.
        squeezed = expected.dim() < actual.dim() and expected.shape == actual.squeeze().shape
        if (expected.shape != actual.shape and not squeezed) or expected.dtype != actual.dtype:
            raise ExportError(
                f"The output {name!r} is {actual.dtype} {list(actual.shape)} in ONNX Runtime, but "
                f"{expected.dtype} {list(expected.shape)} in torch, {where}."
            )
        if name in self._random:
            return
        difference = _difference(expected, actual.reshape(expected.shape))
        limit = self._tolerance
        if expected.is_floating_point():
            limit = max(limit, 8 * torch.finfo(expected.dtype).eps * (expected.element_size() < 4))
        if difference <= limit:
            return
        message = (
            f"The output {name!r} differs between ONNX Runtime and torch by {difference:.3g} "
            f"{where}; the tolerance is {limit:.3g}."
        )
        own = self._rounding(name, expected, inputs)
        if difference <= _COMPARABLE * own < torch.inf:
            raise _RoundingError(
                f"{message} The model amplifies rounding: in torch alone, this output differs "
                f"between float32 and float64 by {own:.2g}. Raise the tolerance."
            )
        kind = _RoundingError if difference <= _SUSPECT * own < torch.inf else ExportError
        raise kind(f"{message} {self._advice(where)}")

    def _rounding(self, name: str, expected: Tensor, inputs: Tensors) -> float:
        """How far torch's own output is from that in float64, or 0 if that cannot be told."""
        if expected.dtype != torch.float32 or self._grids:
            return 0.0
        given = [x.double() if x.is_floating_point() else x.clone() for x in inputs.values()]
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = deepcopy(self._model).double()(*given)
        except Exception:  # the module takes only float32, or cannot be copied
            return 0.0
        return _difference(outputs[self._model.output_names.index(name)], expected)

    def _advice(self, where: str) -> str:
        pools = [
            f"{type(layer).__name__}({layer.output_size})"
            for layer in self._model.modules()
            if re.fullmatch(r"Adaptive(Avg|Max)Pool\dd", type(layer).__name__)
            and layer.output_size not in (1, (1,), (1, 1), (1, 1, 1))
        ]
        if pools and where != _ON_EXAMPLES:
            return (
                f"ONNX has no adaptive pool, so the windows of {pools[0]} are those for the "
                "example's size. Keep the axes that it pools fixed, or pool to a size of 1."
            )
        return (
            "forward may branch on a size, or keep state between calls. If it is only rounding, "
            "raise the tolerance."
        )


def misdeclared(shapes: Mapping[str, Sequence[Size]], tensors: Tensors) -> list[str]:
    """The tensors that contradict their declared shape. A name's first use fixes its size."""
    sizes: dict[Size, int] = {}
    return [
        name
        for name, tensor in tensors.items()
        if len(shapes[name]) != tensor.dim()
        or any(
            size != (axis if isinstance(axis, int) else sizes.setdefault(axis, size))
            for axis, size in zip(shapes[name], tensor.shape, strict=True)
        )
    ]


def _open(path: Path) -> onnxruntime.InferenceSession:
    try:
        onnx.checker.check_model(path, full_check=True)
    except Exception as error:
        raise ExportError(
            f"onnx.checker refuses the model. {root_cause(error)}. Try a higher opset."
        ) from error
    return _start(path)


def _start(path: Path, *, exact_integers: bool = False) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    if exact_integers:  # some processors' kernels may clip a sum
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ExportError(
            f"ONNX Runtime cannot load the model. {root_cause(error)}. It supports float32 best."
        ) from error


def _run(session: onnxruntime.InferenceSession, inputs: Tensors, where: str) -> list[Any]:
    try:
        return list(session.run(None, {name: t.numpy() for name, t in inputs.items()}))
    except Exception as error:
        raise ExportError(f"ONNX Runtime fails {where}. {root_cause(error)}.") from error


def _difference(expected: Tensor, actual: Tensor) -> float:
    if expected.shape != actual.shape:
        return torch.inf
    scaled = expected.is_floating_point()
    expected, actual = expected.double(), actual.double()
    differs = (expected != actual) & ~(expected.isnan() & actual.isnan())
    if not differs.any():
        return 0.0
    scale = expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1) if scaled else 1
    return float((expected - actual)[differs].abs().nan_to_num(torch.inf, torch.inf).max() / scale)
