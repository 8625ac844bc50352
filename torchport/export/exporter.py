"""`export_onnx`: trace, translate, label, check, and only then put the file in its place."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from torchport.export.axes import DynamicAxes, Size, request_axes, resolve_axes
from torchport.export.checking import Checker
from torchport.export.control_flow import has_control_flow
from torchport.export.errors import ExportError
from torchport.export.flat_model import FlatModel
from torchport.export.floor_division import round_quotients_down
from torchport.export.integer_graph import use_integer_kernels
from torchport.export.labelling import label, readable_shapes
from torchport.export.naming import Names
from torchport.export.opsets import lower_opset
from torchport.export.tracing import EXPORTER_OPSET, trace, translate
from torchport.quantization.layers import quantizers_in
from torchport_compat import checks
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.files import StrPath, atomic_path
from torchport_compat.paths import as_path
from torchport_compat.printing import counted
from torchport_compat.torch_utils.binding import as_tensors, bind_inputs
from torchport_compat.torch_utils.state import dry_run, on_cpu
from torchport_compat.torch_utils.wrappers import unwrap

OPSETS = range(11, 24)
FIRST_QUANTIZED_OPSET = 13
MAX_CLIPPING = 0.03  # of an output; a few flipped roundings stay below it
# Protobuf cannot write 2 GiB. The margin is for the graph.
MAX_EMBEDDED_BYTES = 2**31 - 2**24


@dataclass(frozen=True)
class ExportReport:
    """What an export wrote. It can be used as a path, and prints as a summary.

    Attributes:
        path: The ONNX file.
        data_path: The file of weights that belongs beside it, for a model of over 2 GB.
        inputs: The declared shape of each input. Dynamic axes appear by name.
        outputs: The same for the outputs.
        opset: The version of ONNX's operators.
        step: The training step in the metadata.
        difference: The largest that the checks found between ONNX Runtime and torch.
        notes: What a server must do besides running the file.
        quantized: How many operators have int8 weights.

    Example:
        >>> report = export_onnx(nn.ReLU(), "relu.onnx", torch.ones(3, 4))
        >>> report.path.name, report.difference
        ('relu.onnx', 0.0)
    """

    path: Path
    data_path: Path | None
    inputs: dict[str, list[Size]]
    outputs: dict[str, list[Size]]
    opset: int
    step: int | None
    difference: float
    notes: tuple[str, ...] = ()
    quantized: int = 0

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        files = f"{self.path}" + (f" and its weights, {self.data_path}" if self.data_path else "")
        step = "" if self.step is None else f", step {self.step}"
        lines = [f"Wrote {files} (opset {self.opset}{step})"]
        for kind, shapes in (("input ", self.inputs), ("output", self.outputs)):
            lines += [f"  {kind} {name} [{', '.join(map(str, s))}]" for name, s in shapes.items()]
        if self.quantized:
            lines.append(f"  int8 weights in {counted(self.quantized, 'operator')}")
        lines.append(f"ONNX Runtime agrees with torch within {self.difference:.1e}")
        return "\n".join([*lines, *self.notes])


def export_onnx(
    module: nn.Module,
    path: StrPath,
    example_inputs: Any = None,
    dynamic_axes: DynamicAxes | None = None,
    *,
    step: int | None = None,
    opset: int = EXPORTER_OPSET,
    channels_last: bool | Sequence[str] = False,
    dynamic_batch: bool = True,
    input_names: Names | None = None,
    output_names: Names | None = None,
    tolerance: float = 1e-4,
    overwrite: bool = True,
) -> ExportReport:
    """Write what `module` computes in evaluation mode as ONNX, and check it in ONNX Runtime.

    The check runs at the example's shape and at other sizes of each dynamic axis. If it fails,
    no file is written. `module` is left as it was. Layers that a recipe has quantized are written
    with int8 weights, and each of their quantizers may differ by one step.

    Args:
        module: Any `nn.Module`. For one of torchport's Lightning modules, the file has its
            predictions and its step.
        path: The file to write.
        example_inputs: A tuple of `forward`'s arguments, a dictionary of them by name, or the only
            one. By default the module's `example_input_array`.
        dynamic_axes: Further axes of the examples that take any size, by input: `{"x": [1]}`, or
            `{"x": {1: "time"}}` to name them. An empty list fixes that input's batch too.
        step: The training step to record in the metadata.
        opset: The version of ONNX's operators, from 11 to 23.
        channels_last: Make the ONNX model take and give TensorFlow's layout. True means every input
            and output of four axes or more; a list names them. The examples stay in torch's.
        dynamic_batch: Whether axis 0 of the inputs takes any size.
        input_names: Names in place of `forward`'s parameters and dictionary keys: one for each
            input, or a mapping from old to new. The other arguments use the new names.
        output_names: Likewise, in place of "output", "output_1" and dictionary keys.
        tolerance: The difference allowed, relative to an output's largest value if that is over 1.
        overwrite: Whether a file that is already there may be replaced.

    Returns:
        A report of the file's inputs and outputs, and of the largest difference that the check
        found.

    Raises:
        ExportError: The module has no ONNX form, or that disagrees with it.

    Example:
        >>> export_onnx(nn.Linear(4, 2), "linear.onnx", torch.ones(3, 4)).outputs
        {'output': ['batch', 2]}
    """
    _check_options(module, opset, tolerance)
    if example_inputs is None:
        example_inputs = getattr(module, "example_input_array", None)
    if example_inputs is None:
        raise ConfigError("Exporting needs example_inputs: a tuple of forward's arguments.")
    network, own_step = _prediction_path(module)
    step = own_step if step is None else int(step)
    target = as_path(path)
    _check_network(network, opset)
    with (
        _staging(target, overwrite) as staged,
        on_cpu(network),
        dry_run(network, weights=False),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        for quantizer in quantizers_in(network).values():
            quantizer.is_observing = False  # it may be exported in the middle of a step
        model = FlatModel(
            network,
            bind_inputs(network, as_tensors(example_inputs, network, "cpu")),
            channels_last=channels_last,
            input_names=input_names,
            output_names=output_names,
        )
        requests = request_axes(
            model.examples,
            dynamic_axes or {},
            dynamic_batch=dynamic_batch,
            transposed=model.transposed,
        )

        def write(control_flow: bool) -> tuple[dict[str, list[Size]], int, bool, Checker]:
            traced = trace(model, requests, control_flow)
            axes = resolve_axes(requests, traced.shapes)
            shapes = readable_shapes(traced.shapes, axes)
            round_quotients_down(traced.program.graph_module)
            graph = translate(traced, opset)
            quantized = use_integer_kernels(graph)
            lower_opset(graph, opset)
            label(graph, shapes, step)
            is_large = _save(graph, staged)

            checker = Checker(staged, model, shapes, tolerance)
            checker.check_example()
            for axis in axes:
                checker.check_axis(axis, axes, traced.guards.failing_sizes(axis.symbols))
            return shapes, quantized, is_large, checker

        try:
            shapes, quantized, is_large, checker = write(control_flow=False)
        except ExportError:
            if not has_control_flow(network):
                raise
            shapes, quantized, is_large, checker = write(control_flow=True)
    if checker.clipping > MAX_CLIPPING:
        warnings.warn(
            f"On this processor, ONNX Runtime's fast integer kernels clip some sums, which moves "
            f"the outputs by {checker.clipping:.1%}. To serve on one like it, set the session's "
            'option session.x64quantprecision to "1".',
            TorchportWarning,
            stacklevel=2,
        )
    if is_large:
        warnings.warn(
            f"The model is over 2 GB, so its weights are in {_data_path(target)}. "
            f"Keep that file beside {target}.",
            TorchportWarning,
            stacklevel=2,
        )
    return ExportReport(
        path=target,
        data_path=_data_path(target) if is_large else None,
        inputs={name: shapes[name] for name in model.examples},
        outputs={name: shapes[name] for name in model.output_names},
        opset=opset,
        step=step,
        difference=checker.difference,
        quantized=quantized,
    )


def _check_options(module: object, opset: int, tolerance: float) -> None:
    if not isinstance(module, nn.Module):
        raise ConfigError(f"export_onnx takes an nn.Module, not a {type(module).__name__}.")
    if not isinstance(opset, int) or opset not in OPSETS:
        raise ConfigError(f"opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset!r}.")
    if tolerance != math.inf:
        checks.number("tolerance", tolerance, least=0)


def _check_network(network: nn.Module, opset: int) -> None:
    if opset < FIRST_QUANTIZED_OPSET and quantizers_in(network):
        raise ExportError(f"A quantized model needs opset {FIRST_QUANTIZED_OPSET} or higher.")
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in network.modules()):
        raise ExportError("TorchScript cannot be exported. Give the module it was made from.")
    for name, tensor in (*network.named_parameters(), *network.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ExportError(
                f"The lazy parameter {name!r} has no values yet. Train or load the module first."
            )


def _prediction_path(module: Any) -> tuple[nn.Module, int | None]:
    """The plain module to export, and the step that it has been trained to, if it knows."""
    module = unwrap(module)
    step = getattr(module, "global_step", None)
    if hasattr(module, "prediction_module"):
        network = module.prediction_module()
        module = module if network is module else _prediction_path(network)[0]
    return module, step if isinstance(step, int) else None


@contextmanager
def _staging(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a path of the same name in a temporary folder, and move its files in on success.

    The name matters, because a model refers to its external weights by theirs.
    """
    with (
        atomic_path(target, overwrite=overwrite) as partial,
        TemporaryDirectory(partial.name, ".", partial.parent) as folder,
    ):
        staged = Path(folder, target.name)
        yield staged
        if _data_path(staged).exists():
            with atomic_path(_data_path(target), overwrite=overwrite) as partial_data:
                _data_path(staged).rename(partial_data)
        staged.rename(partial)


def _save(graph: ir.Model, path: Path) -> bool:
    """Write the model, and return whether its weights needed a file of their own."""
    weights = [weight.const_value for weight in graph.graph.initializers.values()]
    is_large = sum(weight.nbytes for weight in weights if weight is not None) > MAX_EMBEDDED_BYTES
    ir.save(
        graph, path, format="protobuf", external_data=_data_path(path).name if is_large else None
    )
    return is_large


def _data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
