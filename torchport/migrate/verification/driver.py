"""From a module and a recording to a report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch import nn
from torch.optim import Optimizer

from torchport.migrate.verification import running
from torchport.migrate.verification.causes import (
    amplified_rounding,
    is_rounding,
    likely_cause,
    nudged,
)
from torchport.migrate.verification.difference import difference
from torchport.migrate.verification.experiments import Change
from torchport.migrate.verification.pairing import TensorPair, pair_layers, pair_outputs
from torchport.migrate.verification.recording import (
    Recorded,
    RecordedTraining,
    named,
    read_arrays,
    read_recording,
    read_training,
)
from torchport.migrate.verification.reference import GraphRecording, holds_graph, record_graph
from torchport.migrate.verification.report import Comparison, VerifyReport
from torchport.migrate.verification.training import Replay, TrainStep, replay
from torchport.migrate.verification.unused import checked_parameters, unused_parameters
from torchport_compat import checks
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath

_AMPLIFIED_ROUNDING = 1e-3  # what later layers may make of an early one's rounding
_RAISE_IT = "The differences are as small as float32's rounding. Raise the tolerance."


def verify(
    module: nn.Module,
    recording: StrPath | Mapping[str, Any] | GraphRecording,
    *,
    tolerance: float = 1e-4,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | Mapping[str, str | int] | None = None,
    layers: Mapping[str, str] | None = None,
    channels_first: bool | None = None,
    batch_statistics: bool = False,
    allow_unused: Sequence[str] = (),
    train_step: TrainStep | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
) -> VerifyReport:
    """Run `module` on recorded inputs, and compare it with what TensorFlow computed from them.

    The module runs in evaluation mode and is left unchanged. A NaN, a different shape or an empty
    tensor always fails, and so does a module with a parameter that had no effect.

    Args:
        module: The port, with its weights loaded.
        recording: An `.npz` file, as `record_outputs.py` writes it, or a mapping of arrays.
            A model that `translate` reads serves too: its translation is then the reference.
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
        allow_unused: Submodules or parameters that need have no effect, such as an auxiliary head.
        train_step: Replays recorded training. It takes a batch's tensors in the recorded order,
            makes one update, and returns the loss from before it.
        optimizer: Those that `train_step` uses, so that their state is put back afterwards.

    Returns:
        A report, whether or not the module passed. It is true if it did. Print it for a table.

    Raises:
        ConfigError: If the recording cannot be read or does not fit `forward`.

    Example:
        >>> recording = {"x": np.array([[-1.0, 2.0]]), "y": np.array([[0.0, 2.0]])}
        >>> verify(nn.ReLU(), recording).passed, verify(nn.Tanh(), recording).passed
        (True, False)
    """
    tolerance = checks.number("tolerance", tolerance, least=0)
    is_graph, (tensors, training) = holds_graph(recording), _read(recording, inputs, outputs)
    if training is None and (train_step or optimizer):
        raise ConfigError("There are no steps to replay. Record them with --train-op and --loss.")
    parameters = checked_parameters(module, _as_list(allow_unused) or ())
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

    def paired(run: running.ForwardPass) -> list[TensorPair]:
        pairs = pair_layers(inner, run, paths, tolerance)
        return pairs + pair_outputs(results, run, keys, run.channels_first or not has_maps)

    def pairs_now(given: list[Recorded] = fed) -> list[TensorPair]:
        """Run again, in the layout that was chosen. A change may well make the module fail."""
        try:
            return paired(running.run_module(module, given, run.channels_first, sizes))
        except Exception:
            return []

    def passes_now() -> bool:
        return _report(pairs_now(), len(inner), run, tolerance, rest).passed

    with running.using_batch_statistics(module) if batch_statistics else nullcontext():
        trials = []
        for run in running.runs_that_work(module, fed, channels_first, sizes):
            pairs = paired(run)
            trials.append((_report(pairs, len(inner), run, tolerance, rest), pairs, run))
            if trials[-1][0].passed:
                break
        report, pairs, run = max(trials, key=lambda trial: _progress(trial[0]))
        if report.passed:
            unused = unused_parameters(module, parameters, run.arguments, passes_now)
            report = replace(report, unused=tuple(unused))
        else:
            report = replace(report, cause=_cause(report, pairs, run, fed, pairs_now))
    if is_graph:
        note = "The reference is the graph's translation on random inputs, not TensorFlow itself."
        return replace(report, notes=(note, *report.notes), reference="the graph's translation")
    if training is None:
        return report
    if train_step is None:
        note = "The recorded steps of training were not replayed. Give train_step= for that."
        return replace(report, notes=(*report.notes, note))
    optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    steps = replay(module, training, train_step, optimizers, run.channels_first, tolerance)
    return _with_training(report, steps)


def recorded_arguments(
    module: nn.Module,
    recording: StrPath | Mapping[str, Any] | GraphRecording,
    inputs: Sequence[str] | None = None,
    channels_first: bool | None = None,
    outputs: Sequence[str] | Mapping[str, str | int] | None = None,
) -> tuple[Any, ...]:
    """Turn a recording's inputs into `example_inputs` for loading.

    It takes the arguments of `verify`.

    Returns:
        The recorded inputs, in the order and layout that `forward` accepts.

    Example:
        >>> recorded_arguments(nn.Linear(2, 1), {"x": [[1.0, 2.0]], "y": [[3.0]]})
        (tensor([[1., 2.]]),)
    """
    fed = running.choose_inputs(module, _read(recording, inputs, outputs)[0], _as_list(inputs))
    return next(running.runs_that_work(module, fed, channels_first)).arguments


def _read(
    source: Any, inputs: Sequence[str] | None, outputs: Sequence[str] | Mapping[str, Any] | None
) -> tuple[list[Recorded], RecordedTraining | None]:
    if holds_graph(source) and not isinstance(source, GraphRecording):
        source = record_graph(source, _as_list(inputs), _as_list(outputs))
    if isinstance(source, GraphRecording):
        return source.tensors, None
    arrays = read_arrays(source)
    return read_recording(arrays), read_training(arrays)


def _with_training(report: VerifyReport, steps: Replay) -> VerifyReport:
    cause, notes = report.cause, [*report.notes, *steps.notes]
    differs = [row.status == "differs" for row in steps.rows]
    if report.first_divergence is None and differs[0]:
        cause = (
            "The loss differs before any update, though the outputs agree. Check its reduction "
            "and penalties, and the layers that behave differently in training."
        )
    elif report.first_divergence is None and any(differs):
        cause = steps.first_update
    elif cause == _RAISE_IT and any(row.error > _AMPLIFIED_ROUNDING for row in steps.rows):
        cause = None
    if steps.first_update not in (None, cause):
        notes.append(str(steps.first_update))
    rows = (*report.comparisons, *steps.rows)
    losses = tuple(steps.losses)
    return replace(report, comparisons=rows, cause=cause, notes=tuple(notes), losses=losses)


def _cause(
    report: VerifyReport,
    pairs: list[TensorPair],
    run: running.ForwardPass,
    fed: list[Recorded],
    pairs_now: Callable[[list[Recorded]], list[TensorPair]],
) -> str | None:
    at = next(i for i, row in enumerate(report.comparisons) if row.status == "differs")
    pair, tolerance = pairs[at], report.tolerance
    if is_rounding(pair) and not _is_far_off(pairs, tolerance):
        return _RAISE_IT
    for again in pairs_now([nudged(tensor) for tensor in fed])[at : at + 1]:
        if cause := amplified_rounding(pair, again):
            return cause

    def mends(change: Change) -> bool:
        with change():
            return any(p.difference.error <= tolerance for p in pairs_now(fed)[at : at + 1])

    earlier = run.activations[: pair.source.position + 1] if pair.source else []
    swapped = report.comparisons[at].kind == "output" and _other_output(pair, run, tolerance)
    return swapped or likely_cause(pair, earlier, mends)


def _is_far_off(pairs: list[TensorPair], tolerance: float) -> bool:
    """Whether an output, or a layer that was asked for, differs by more than rounding explains."""
    return any(
        pair.difference.error > max(tolerance, _AMPLIFIED_ROUNDING) and not is_rounding(pair)
        for pair in pairs
        if not pair.recorded.automatic
    )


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
    rows, is_far_off = [], _is_far_off(pairs, tolerance)
    for number, pair in enumerate(pairs):
        tensor, partner = pair.recorded, pair.partner
        kind: Literal["layer", "output"] = "layer" if number < layers else "output"
        status: Literal["ok", "differs", "skipped"] = "differs"
        if pair.difference.error <= tolerance:
            status = "ok"
        elif kind == "layer" and tensor.automatic and (tensor.name in vouched or not partner):
            status, partner = "skipped", None
        elif kind == "layer" and is_far_off and is_rounding(pair):
            status = "skipped"
        if partner == "output" and pair.source:
            partner = str(pair.source)
        rows.append(Comparison(tensor.name, kind, partner, *pair.difference, status))
    return VerifyReport(tuple(rows), tolerance, None, _notes(pairs, layers, run, recorded))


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


def _progress(report: VerifyReport) -> tuple[bool, int, float]:
    """Of two failed layouts, the one that got further is the one that was meant."""
    agreeing = sum(row.status == "ok" for row in report.comparisons)
    return report.passed, agreeing, -report.max_difference
