"""Writing a TensorFlow run as a file for a given module: a Lightning `.ckpt`, or safetensors."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchport.migrate.loading import load_tf_checkpoint
from torchport.migrate.report import LoadReport
from torchport.runtime.checkpointing.files import FORMAT_VERSION, write_checkpoint
from torchport.runtime.checkpointing.module_state import take_snapshot
from torchport.runtime.lightning_internals import loop_states
from torchport.runtime.module import StepModule
from torchport.runtime.progress import RunProgress
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.files import StrPath
from torchport_compat.torch_utils.weights_file import write_state

Inputs = tuple[Any, ...] | None


def write_weights(
    module: nn.Module, path: StrPath, output: Path, example_inputs: Inputs, **options: Any
) -> LoadReport:
    """Load the checkpoint at `path`, and write the module's `state_dict` as safetensors."""
    if isinstance(module, StepModule):
        report = _import(module, path, example_inputs, options)
    else:
        report = load_tf_checkpoint(module, path, example_inputs=example_inputs, **options)
    state = {name: v for name, v in module.state_dict().items() if isinstance(v, Tensor)}
    write_state(state, output, global_step=str(report.global_step))
    return report


def write_resumable(
    module: nn.Module,
    path: StrPath,
    output: Path,
    example_inputs: Inputs,
    steps_per_epoch: int | None = None,
    **options: Any,
) -> LoadReport:
    """Load the checkpoint at `path`, and write a file that `Trainer.fit(ckpt_path=)` resumes."""
    if isinstance(module, StepModule):
        report = _import(module, path, example_inputs, options)
        module.run_progress.epoch = module.global_step // steps_per_epoch if steps_per_epoch else 0
        write_checkpoint(take_snapshot(module), output)
        return report

    optimizers, schedulers = _configured(module)
    report = load_tf_checkpoint(
        module, path, example_inputs=example_inputs, optimizer=optimizers, **options
    )
    step = report.global_step
    epoch = step // steps_per_epoch if steps_per_epoch else None
    for scheduler, interval, frequency in schedulers:
        _advance(scheduler, step if interval == "step" else epoch, frequency)
    loops = loop_states(RunProgress(step=step, epoch=epoch or 0), 1, None)
    checkpoint = {
        "pytorch-lightning_version": lightning.__version__,
        "epoch": epoch or 0,
        "global_step": step,
        "state_dict": module.state_dict(),
        "loops": loops,
        "callbacks": {},
        "optimizer_states": [optimizer.state_dict() for optimizer in optimizers],
        "lr_schedulers": [scheduler.state_dict() for scheduler, _, _ in schedulers],
        "torchport": {
            "format_version": FORMAT_VERSION,
            "step": step,
            "tf_import": report.carried(),
        },
    }
    if isinstance(module, LightningModule):
        # For `load_from_checkpoint`. Other objects would have to be pickled.
        if plain := {key: value for key, value in module.hparams.items() if _is_plain(value)}:
            checkpoint[module.CHECKPOINT_HYPER_PARAMS_KEY] = plain
        module.on_save_checkpoint(checkpoint)
    else:
        report.notes.append(
            "An nn.Module has no optimizer, so no slots were written. To carry them over, have "
            "the factory return a LightningModule."
        )
    if report.masks:
        report.notes.append("To keep pruned weights at zero, train with torchport.RecipeCallback.")
    write_checkpoint(checkpoint, output)
    return report


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple) and type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)


def _import(
    module: StepModule, path: StrPath, example_inputs: Inputs, options: Mapping[str, Any]
) -> LoadReport:
    if example_inputs is None and module.example_input_array is not None:
        given = module.example_input_array
        example_inputs = given if isinstance(given, tuple) else (given,)
    batch = None if example_inputs is None else module.batch_of(example_inputs)
    return module.import_tf_checkpoint(path, batch, **options)


def _configured(module: nn.Module) -> tuple[list[Optimizer], list[tuple[LRScheduler, str, int]]]:
    """The optimizers of `configure_optimizers`, and each scheduler with its interval."""
    if not isinstance(module, LightningModule):
        return [], []
    if type(module).configure_optimizers is LightningModule.configure_optimizers:
        return [], []
    try:
        found = list(_flatten(module.configure_optimizers(), {}))
    except RuntimeError as error:
        raise ConfigError(
            f"{type(module).__name__}.configure_optimizers failed: {error} It is called with no "
            "Trainer here, so give it its settings through the constructor."
        ) from error
    schedulers = [
        (item, config.get("interval", "epoch"), config.get("frequency", 1))
        for item, config in found
        if isinstance(item, LRScheduler)
    ]
    return [item for item, _ in found if isinstance(item, Optimizer)], schedulers


def _flatten(value: Any, config: Mapping[str, Any]) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """Everything in nested lists and dicts, each with the dict that holds it."""
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _flatten(item, value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item, {})
    else:
        yield value, config


def _advance(scheduler: LRScheduler, count: int | None, frequency: int) -> None:
    """Bring a scheduler to where it would be after `count` steps or epochs."""
    if count is None or isinstance(scheduler, ReduceLROnPlateau):
        remedy = " Give --steps-per-epoch to bring it to the run's epoch." * (count is None)
        message = f"{type(scheduler).__name__} starts from its beginning.{remedy}"
        warnings.warn(message, TorchportWarning, stacklevel=2)
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # that it has not run yet
        for _ in range(count // frequency):
            scheduler.step()
