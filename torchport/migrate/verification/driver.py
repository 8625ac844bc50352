"""From a module and a recording to a report."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np
from torch import nn

from torchport.migrate.verification import running
from torchport.migrate.verification.causes import likely_cause
from torchport.migrate.verification.difference import difference
from torchport.migrate.verification.pairing import TensorPair, pair_layers, pair_outputs
from torchport.migrate.verification.recording import Recorded, named, read_recording
from torchport.migrate.verification.report import Comparison, VerifyReport
from torchport_compat import checks
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath


def verify(
    module: nn.Module,
    recording: StrPath | Mapping[str, Any],
    *,
    tolerance: float = 1e-4,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | Mapping[str, str | int] | None = None,
    layers: Mapping[str, str] | None = None,
    channels_first: bool | None = None,
    batch_statistics: bool = False,
) -> VerifyReport:
    """Run `module` on recorded inputs, and compare it with what TensorFlow computed from them.

    The module runs in evaluation mode and is left as it was. A NaN, another shape or an empty
    tensor never passes.

        report = torchport.verify(net, "recording.npz")
        assert report.passed, report

    Args:
        module: The port, with its weights loaded.
        recording: An `.npz` file, as `record_outputs.py` writes it, or a mapping of arrays.
        tolerance: The largest error. It is absolute for values up to 1 and relative above; a tensor
            that is below 1 throughout is judged against its own largest value.
        inputs: The recorded tensors that `forward` takes, in order.
        outputs: The recorded tensors that `forward` returns, in order, or a mapping from each to
            its key or index in the result.
        layers: From recorded tensors to the submodules that should return them. Without it, they
            are paired by name or found by their values.
        channels_first: Whether the module takes its maps with channels on axis 1. By default both
            layouts are tried.
        batch_statistics: Have batch norms use the batch's own, as a graph built for training does.

    Raises:
        ConfigError: If the recording cannot be read or does not fit `forward`.
    """
    tolerance = checks.number("tolerance", tolerance, least=0)
    tensors = read_recording(recording)
    fed = running.choose_inputs(module, tensors, _as_list(inputs))
    rest = [tensor for tensor in tensors if not any(tensor is x for x in fed)]
    paths = _submodule_paths(module, rest, layers or {})
    results = _choose_outputs(rest, _as_list(outputs), paths)
    names = {tensor.name for tensor in results}
    inner = [t for t in rest if t.name not in names and (t.kind == "layer" or t.name in paths)]
    given = outputs.items() if isinstance(outputs, Mapping) else ()
    keys = {name.removesuffix(":0"): str(key) for name, key in given}
    has_maps = channels_first is not None or any(tensor.value.ndim > 2 for tensor in fed)
    sizes = {tensor.value.size for tensor in inner + results}

    reports = []
    with running.using_batch_statistics(module) if batch_statistics else nullcontext():
        for run in running.runs_that_work(module, fed, channels_first, sizes):
            pairs = pair_layers(inner, run, paths, tolerance)
            pairs += pair_outputs(results, run, keys, run.channels_first or not has_maps)
            reports.append(_report(pairs, len(inner), run, tolerance, rest))
            if reports[-1].passed:
                return reports[-1]
    return max(reports, key=_progress)


def recorded_arguments(
    module: nn.Module,
    recording: StrPath | Mapping[str, Any],
    inputs: Sequence[str] | None = None,
    channels_first: bool | None = None,
) -> tuple[Any, ...]:
    """The recorded inputs as `forward` takes them, to serve as `example_inputs` when loading."""
    fed = running.choose_inputs(module, read_recording(recording), _as_list(inputs))
    return next(running.runs_that_work(module, fed, channels_first)).arguments


def _as_list(names: Sequence[str] | Mapping[str, Any] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _submodule_paths(
    module: nn.Module, tensors: list[Recorded], layers: Mapping[str, str]
) -> dict[str, str]:
    """The user's pairs, and the tensors that are simply named after a submodule."""
    known = {path for path, _ in module.named_modules() if path}
    paths = {
        tensor.name: path
        for tensor in tensors
        if tensor.kind in ("layer", None) and not tensor.automatic
        if (path := tensor.name.replace("/", ".")) in known
    }
    return paths | {named(tensors, name, "layer").name: path for name, path in layers.items()}


def _choose_outputs(
    tensors: list[Recorded], names: list[str] | None, paths: Mapping[str, str]
) -> list[Recorded]:
    plain = [tensor for tensor in tensors if tensor.kind is None]
    if names is not None:
        chosen = [named(tensors, name, "output") for name in names]
    else:
        chosen = [tensor for tensor in tensors if tensor.kind == "output"]
        chosen = chosen or [tensor for tensor in plain if tensor.name not in paths] or plain[-1:]
    if not chosen:
        raise ConfigError("There is no recorded output to compare. Record the model's outputs.")
    return chosen


def _report(
    pairs: list[TensorPair],
    layers: int,
    run: running.ForwardPass,
    tolerance: float,
    recorded: list[Recorded],
) -> VerifyReport:
    vouched = _confirmed(pairs, recorded, tolerance)
    rows, cause, has_diverged = [], None, False
    for number, pair in enumerate(pairs):
        tensor, partner = pair.recorded, pair.partner
        kind: Literal["layer", "output"] = "layer" if number < layers else "output"
        status: Literal["ok", "differs", "skipped"] = "differs"
        if pair.difference.error <= tolerance:
            status = "ok"
        elif kind == "layer" and tensor.automatic and (tensor.name in vouched or not partner):
            status, partner = "skipped", None
        elif not has_diverged:
            has_diverged = True
            cause = (kind == "output" and _other_output(pair, run, tolerance)) or likely_cause(pair)
        if partner == "output" and pair.source:
            partner = str(pair.source)
        rows.append(Comparison(tensor.name, kind, partner, *pair.difference, status))
    return VerifyReport(tuple(rows), tolerance, cause, _notes(pairs, layers, run, recorded))


def _confirmed(pairs: list[TensorPair], recorded: list[Recorded], tolerance: float) -> set[str]:
    """The tensors that lie upstream of one that agrees, or of no compared output."""
    after = {tensor.name: tensor.after for tensor in recorded}

    def upstream(tensors: list[Recorded]) -> set[str]:
        found, pending = set(), [name for tensor in tensors for name in tensor.after]
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += after.get(name, ())
        return found

    agreeing = [pair.recorded for pair in pairs if pair.difference.error <= tolerance]
    # Class indices, or a layer that is zero throughout, can agree by luck.
    telling = [t for t in agreeing if t.value.dtype.kind in "fc" and t.value.any()]
    asked_for = [pair.recorded for pair in pairs if not pair.recorded.automatic]
    return upstream(telling) | (after.keys() - upstream(asked_for))


def _other_output(pair: TensorPair, run: running.ForwardPass, tolerance: float) -> str | None:
    for key, value in run.outputs.items():
        if key != pair.partner and difference(pair.recorded.value, value).error <= tolerance:
            return f"It matches the module's output {key!r}. Pair them with outputs= (--outputs)."
    return None


def _notes(
    pairs: list[TensorPair], layers: int, run: running.ForwardPass, recorded: list[Recorded]
) -> tuple[str, ...]:
    notes = ["The inputs were fed with channels first."] if run.channels_first else []
    compared, partners = {p.recorded.name for p in pairs}, {p.partner for p in pairs[layers:]}
    if unused := [t.name for t in recorded if t.name not in compared and t.kind != "input"]:
        notes.append(f"Recorded, but not compared: {', '.join(unused)}.")
    if unchecked := [key for key in run.outputs if key not in partners]:
        notes.append(f"Outputs of the module with no recording: {', '.join(unchecked)}.")
    for tensor in (pair.recorded for pair in pairs[layers:]):
        if tensor.value.size > 1 and np.all(tensor.value == tensor.value.flat[0]):
            notes.append(f"Every value of {tensor.name} is the same, so it proves little.")
    return tuple(notes)


def _progress(report: VerifyReport) -> tuple[int, float]:
    """Of two failed layouts, the one that got further is the one that was meant."""
    return sum(row.status == "ok" for row in report.comparisons), -report.max_difference
