"""The runtime's summaries and checkpoints, at edflow's intervals."""

import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from torchport.runtime import Checkpointer, RunConfig, StepModule, Summaries, lightning_internals
from torchport.runtime.callbacks.summaries import collect_summaries
from torchport.runtime.checkpointing.files import list_checkpoints
from torchport.runtime.logic import StepLogic
from torchport.trainers.config import EdflowSettings
from torchport.trainers.images import image_grid, write_grid
from torchport.trainers.parameters import parameter_table
from torchport_compat.errors import TorchportWarning
from torchport_compat.paths import as_path
from torchport_compat.torch_utils.state import preserve_state

logger = logging.getLogger("torchport")

GetImages = Callable[[], Mapping[str, Any]]


def run_folder(module: StepModule, root: Path | None) -> Path | None:
    """Where the run writes, if anywhere."""
    trainer = module.trainer
    if root:
        return root
    if module.engine_settings:
        return module.engine_settings[0]
    # A Trainer that was given no logger and no folder should leave the working directory clean.
    if trainer.loggers or as_path(trainer.default_root_dir).resolve() != Path.cwd().resolve():
        return as_path(trainer.log_dir or trainer.default_root_dir)
    return None


def make_callbacks(
    module: StepModule, settings: EdflowSettings, root: Path | None, get_images: GetImages
) -> list[Callback]:
    """The callbacks that the config asks for, except where the user has chosen otherwise."""
    trainer, folder, keep = module.trainer, run_folder(module, root), settings.ckpt_keep
    run = module.engine_settings[1] if module.engine_settings else RunConfig()
    monitors: list[Callback] = []
    if not _user_brings(trainer, Summaries):
        monitors.append(DoublingSummaries(folder, settings, run, get_images))
    if module.engine_settings:
        each_epoch = not (run.save_checkpoints_steps or run.save_checkpoints_secs)
        if keep is None and run.keep_checkpoint_max != RunConfig().keep_checkpoint_max:
            keep = run.keep_checkpoint_max
    else:
        each_epoch = bool(root or trainer.checkpoint_callbacks)
        folder = folder or (as_path(trainer.default_root_dir) if settings.ckpt_freq else None)
    if folder and (settings.ckpt_freq or each_epoch) and not _user_brings(trainer, Checkpointer):
        monitors.append(EpochCheckpointer(folder, settings.ckpt_freq, keep))
    return monitors


class DoublingSummaries(Summaries):
    """Logs scalars and images under the number of the step that computed them, counted from 0."""

    def __init__(
        self, folder: Path | None, settings: EdflowSettings, run: RunConfig, get_images: GetImages
    ) -> None:
        super().__init__(
            folder,
            every_steps=None,
            count_every_steps=run.log_step_count_steps,
            count_every_secs=run.log_step_count_secs,
        )
        self._settings, self._get_images = settings, get_images

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        module = cast(StepModule, pl_module)
        if trainer.is_global_zero:
            print(parameter_table(module.get_network(), module.named_optimizers), flush=True)

    def on_step_end(self, trainer: Trainer, module: StepLogic, step: int) -> None:
        super().on_step_end(trainer, module, step)
        if self._settings.logs_at(step - 1):
            self._log(trainer, module, step - 1)

    def _log(self, trainer: Trainer, module: StepLogic, step: int) -> None:
        module.fit_state.check_losses()
        with preserve_state(module, weights=False):  # how often we log must not change the run
            scalars = collect_summaries(trainer, module)
            images = self._get_images()
        if not trainer.is_global_zero:
            return
        self.write(trainer, scalars, step)
        numbers = {tag: float(value) for tag, value in scalars.items() if isinstance(tag, str)}
        logger.info("%s", ", ".join(f"{tag} {value:.6g}" for tag, value in numbers.items()))
        # Lightning gives its loggers the others itself, at the steps where they were computed.
        own = {tag: n for tag, n in numbers.items() if tag not in trainer.callback_metrics}
        for other in trainer.loggers:
            if not (isinstance(other, TensorBoardLogger) and self._writes_to(other.log_dir)):
                other.log_metrics(own, step)
        for name, batch in images.items():
            self._log_images(name, batch, step)

    def _log_images(self, name: str, batch: Any, step: int) -> None:
        grid = image_grid(name, batch)
        if self.files is not None:
            write_grid(grid, self.files.folder, name, step)
            if self._settings.log_images_to_tensorboard:
                self.files.write_image(name, grid, step)

    def _writes_to(self, folder: str) -> bool:
        return self.files is not None and self.files.folder == as_path(folder)


class EpochCheckpointer(Checkpointer):
    """Saves after each epoch, or at the multiples of `ckpt_freq` from 0 on; and at the end."""

    def __init__(self, folder: Path, ckpt_freq: int | None, keep: int | None) -> None:
        super().__init__(folder, every_steps=ckpt_freq, every_epoch=not ckpt_freq, keep=keep)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if pl_module.global_step:
            return
        if trainer.is_global_zero and (step := max(list_checkpoints(self.folder), default=0)):
            warnings.warn(
                f"{self.folder} holds a run that reached step {step}. This one starts from 0 and "
                "will overwrite its checkpoints. To continue that run, call initialize(folder); "
                "to keep it, give another root.",
                TorchportWarning,
                stacklevel=2,
            )
        if self.every_steps:
            self.save(trainer, cast(StepModule, pl_module))


def _user_brings(trainer: Trainer, kind: type[Callback]) -> bool:
    return any(
        isinstance(callback, kind)
        and not isinstance(callback, DoublingSummaries | EpochCheckpointer)
        for callback in lightning_internals.callbacks(trainer)
    )
