"""Translating what TensorFlow saved: into a folder of source and weights, or into a module."""

import gc
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from torch import nn

from torchport.translation.canned import DRAFT_FILE, Draft, draft_estimator
from torchport.translation.choosing import Choice, choose
from torchport.translation.choosing_compiled import choose_compiled, with_training
from torchport.translation.comparison import recording_of_training
from torchport.translation.ir import Request
from torchport.translation.normalize.modes import mode_placeholders
from torchport.translation.pipeline import STAGES, Translation, translate_graph
from torchport.translation.reading import read_model
from torchport.translation.report import TranslationReport
from torchport.translation.saved_model import flatten
from torchport.translation.training.loss_source import LOSS
from torchport.translation.training.revising import revised
from torchport.translation.writing.model_file import WEIGHTS_FILE
from torchport_compat.checks import optional_count
from torchport_compat.errors import (
    CheckpointError,
    ConfigError,
    TorchportError,
    TorchportWarning,
    printable,
)
from torchport_compat.files import StrPath, atomic_folder, refuse_filled_folder
from torchport_compat.graph import Graph
from torchport_compat.paths import as_path
from torchport_compat.recipes import RecipeSource, load_recipe
from torchport_compat.torch_utils.weights_file import write_state


def translate(
    path: StrPath,
    output: StrPath,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    fixed: Mapping[str, Any] | None = None,
    train_op: str | Literal[False] | None = None,
    loss: str | None = None,
    signature: str | None = None,
    recipe: RecipeSource | None = None,
    steps_per_epoch: int | None = None,
    allow_missing: bool = False,
    check: bool = True,
    overwrite: bool = False,
    progress: bool = False,
) -> TranslationReport | Draft:
    """Write a TensorFlow model as PyTorch source, with its weights, into a folder.

    The folder gets `model.py`, whose `load()` returns the network, `weights.safetensors` and
    `map.yaml`. With a training op it also gets `training.py`, whose `load()` returns a Lightning
    module that continues training, `training.ckpt` and `fit.yaml`. On an error, nothing is written.

    A canned estimator's run needs no translation. Unless its tensors are named, the folder gets
    only `estimator.py`, which makes torchport's class of that name.

    Args:
        path: A model directory, a checkpoint with its `.meta`, a SavedModel, a frozen graph, or
            a Keras model in an `.h5` or `.keras` file.
        output: The folder to write.
        inputs: The tensors that are given, or a signature's keys. Any tensor can be one.
        outputs: The tensors that `forward` returns. What is not named is chosen from the graph.
        fixed: Tensors to replace by constants, such as `{"keep_prob": 1.0}`.
        train_op: The op that trains, or False to leave training out.
        loss: The tensor to report as the loss.
        signature: Which of a SavedModel's signatures to use.
        recipe: The SparseML or native recipe, so that pruning continues.
        steps_per_epoch: The length of the recipe's epochs. By default, that of the input.
        allow_missing: Leave a function to fill in for each op that has no translation.
        check: Test the layers against an op-by-op translation, and drop any that disagree.
        overwrite: Replace these files in a folder that is not empty.
        progress: Show a progress bar, if standard error is a terminal.

    Returns:
        What was chosen, the layers, and what the check showed. Print it.

    Raises:
        CheckpointError: If the graph or its checkpoint is missing, damaged or past a limit.
        ConfigError: If a name is wrong, or a choice is not evident.
        TorchportError: If ops have no translation, or the folder is not empty.

    Example:
        >>> from torchport.demo import copy_run
        >>> report = translate(copy_run("tf_run"), "port")
        >>> print(report)
        Translated tf_run/model.ckpt-120.meta into port: fit.yaml, map.yaml, model.py, ...
    """
    folder = as_path(output)
    refuse_filled_folder(folder, overwrite=overwrite)
    if recipe is None and optional_count("steps_per_epoch", steps_per_epoch):
        raise ConfigError(
            "steps_per_epoch is the length of a recipe's epochs. Give the recipe too."
        )
    if recipe is not None and train_op is False:
        raise ConfigError("A recipe needs a training op. Leave out one of the two.")
    pruning = None if recipe is None else load_recipe(recipe)
    with (
        _collecting_rarely(),
        _progress_bar(progress) as begin,
        _opened(path, signature, begin) as graph,
    ):
        if not (inputs or outputs) and (draft := draft_estimator(graph)):
            with atomic_folder(folder, overwrite=overwrite) as partial:
                (partial / DRAFT_FILE).write_text(draft.source, encoding="utf-8")
            return draft
        choice = choose(
            graph,
            inputs=inputs,
            outputs=outputs,
            fixed=fixed,
            train_op=train_op,
            loss=loss,
            signature=signature,
            modes=mode_placeholders(graph),
            must_train=recipe is not None and not graph.keras,
        )
        if graph.keras and train_op is not False:
            choose_compiled(
                graph, choice, allow_missing=allow_missing, must_train=pruning is not None
            )

        def write() -> TranslationReport:
            translation = _translate(graph, choice, allow_missing, check, begin)
            while (tried := choice.training) is not None:
                choice.training = revised(tried, translation, prunes_on=pruning is not None)
                if choice.training is tried:
                    break
                translation = _translate(graph, choice, allow_missing, check, begin)
            begin("Writing")
            report = TranslationReport.of(translation, folder, choice.reasons)
            report.training = choice.training or choice.compiled
            report.notes += choice.notes
            report.warnings += choice.warnings
            with atomic_folder(folder, overwrite=overwrite) as partial:
                _write_network(translation, partial)
                if choice.training is not None:
                    from torchport.translated import write_training  # Lightning takes seconds

                    report.training_recording = recording_of_training(translation, choice.training)
                    report.notes += write_training(
                        partial, translation, choice.training, pruning, steps_per_epoch
                    )
                elif (plan := choice.compiled) is not None:
                    from torchport.translated_keras import write_keras_training

                    report.warnings += plan.warnings
                    report.notes += write_keras_training(
                        partial, translation, plan, pruning, steps_per_epoch
                    )
                report.files = sorted(file.name for file in partial.iterdir())
                _warn(report.warnings)  # before the folder is there, since a filter may raise
            return report

        try:
            return write()
        except CheckpointError:
            raise  # the network needs the same files
        except TorchportError as error:
            if not (choice.training or choice.compiled) or train_op or loss or pruning is not None:
                raise
            choice.leave_training(error)
        return write()


def load_tf_model(
    path: StrPath,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    fixed: Mapping[str, Any] | None = None,
    signature: str | None = None,
    train_op: str | Literal[False] | None = None,
    loss: str | None = None,
    allow_missing: bool = False,
    check: bool = True,
) -> nn.Module:
    """Translate a TensorFlow model in memory, without writing any files.

    It takes the arguments of `translate`. A training op only helps to choose inputs and outputs.

    Returns:
        The network that `translate` would write, with its weights and in evaluation mode.

    Example:
        >>> from torchport.demo import copy_run
        >>> load_tf_model(copy_run("tf_run"))(torch.zeros(1, 8, 8, 1)).shape
        torch.Size([1, 10])
    """
    with _collecting_rarely(), _opened(path, signature) as graph:
        choice = choose(
            graph,
            inputs=inputs,
            outputs=outputs,
            fixed=fixed,
            train_op=False if inputs and outputs else train_op,
            loss=loss,
            signature=signature,
            modes=mode_placeholders(graph),
        )
        choice.training = None
        translation = _translate(graph, choice, allow_missing, check)
        _warn(translation.warnings)
        return translation.module()


def _translate(
    graph: Graph,
    choice: Choice,
    allow_missing: bool,
    check: bool,
    begin: Callable[[str], None] = lambda stage: None,
) -> Translation:
    request = Request(choice.inputs, choice.outputs, choice.fixed, names=choice.names)
    if training := choice.training:
        extras, carried = {LOSS: training.results}, training.carried
        request = replace(
            request,
            extras=extras,
            carried=carried,
            keeps_masks=training.keeps_masks,
            apart=training.apart,
        )
    if choice.compiled:
        request = with_training(request, choice.compiled)
    return translate_graph(graph, request, allow_missing=allow_missing, check=check, progress=begin)


def _write_network(translation: Translation, folder: Path) -> None:
    (folder / "model.py").write_text(translation.source(), encoding="utf-8")
    inputs = json.dumps(translation.parameters)  # for `torchport export` and `verify`
    write_state(translation.state(), folder / WEIGHTS_FILE, torchport_inputs=inputs)
    (folder / "map.yaml").write_text(translation.map_text(), encoding="utf-8")


def _warn(messages: Sequence[str]) -> None:
    for message in messages:
        warnings.warn(printable(message), TorchportWarning, stacklevel=3)


@contextmanager
def _opened(
    path: StrPath, signature: str | None, begin: Callable[[str], None] = lambda stage: None
) -> Iterator[Graph]:
    begin("Reading")
    graph = read_model(path)
    try:
        yield flatten(graph, signature)
    finally:
        if graph.checkpoint is not None:
            graph.checkpoint.close()


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Nearly all objects live to the end, and looking through them takes a third of the time."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 200_000), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def _progress_bar(is_wanted: bool) -> Iterator[Callable[[str], None]]:
    """Yield a function that is told of each stage as it begins."""
    stages, console = ("Reading", *STAGES, "Writing"), Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True)
    with bar if is_wanted and console.is_terminal else nullcontext():
        task = bar.add_task("", total=len(stages))
        yield lambda stage: bar.update(task, description=stage, completed=stages.index(stage))
