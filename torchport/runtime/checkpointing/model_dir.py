"""Keeping a module in step with its model directory."""

import logging
import os
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import rank_zero_only

from torchport.runtime.checkpointing.files import (
    PREFIX,
    Checkpoint,
    checkpoint_path,
    find_newest,
    is_native,
    list_checkpoints,
    read_checkpoint,
    read_newest,
    write_checkpoint,
    write_step,
)
from torchport.runtime.checkpointing.lock import WriterLock
from torchport.runtime.checkpointing.module_state import (
    load_snapshot,
    take_snapshot,
)
from torchport.runtime.logic import StepLogic
from torchport.runtime.optimizer_state import OtherOptimizersError
from torchport.runtime.progress import RunProgress
from torchport_compat.checkpoint import holds_checkpoint, open_checkpoint
from torchport_compat.checkpoint.locate import is_prefix
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.files import StrPath
from torchport_compat.paths import (
    as_path,
    is_file,
    is_folder,
    is_local,
    model_path,
    version,
    with_ending,
)
from torchport_compat.paths.archives import ArchivePath

if TYPE_CHECKING:
    from torchport.migrate import LoadReport

logger = logging.getLogger("torchport")

_UNSEEN = object()


class ModelDir:
    """Loads what the folder holds, unless the module has that state already.

    Attributes:
        tf_report: What mapped to what, if a TensorFlow run was loaded.
    """

    def __init__(
        self,
        module: StepLogic,
        folder: StrPath | None,
        restore: bool,
        warm_start: Callable[[Any], object] | None,
        tf_options: Mapping[str, Any],
    ) -> None:
        self.folder = None if folder is None else _checked_folder(model_path(folder))
        self.lock = WriterLock(self.folder, PREFIX)
        self.tf_options = tf_options
        self.tf_report: LoadReport | None = None
        self._module = module
        self._warm_start = warm_start
        self._seen: object = _UNSEEN if restore else self._newest_file()

    def latest(self) -> Path | None:
        if self.folder is None:
            return None
        if native := find_newest(self.folder):
            return native
        if not holds_checkpoint(self.folder):
            return None
        with open_checkpoint(self.folder) as checkpoint:
            return checkpoint.path

    def check_writable(self) -> None:
        """Fail before training, and not at its first checkpoint."""
        if isinstance(self.folder, ArchivePath):
            raise ConfigError(
                f"Training writes into model_dir, and {self.folder} is in an archive. Unpack it."
            )
        if self.folder is None or not is_local(self.folder):  # a bucket is tried by the lock
            return
        nearest = next(path for path in (self.folder, *self.folder.parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise ConfigError(
                f"Training writes into model_dir, and {nearest} is not a writable folder. Choose "
                "another; to continue a run that is read-only, copy it first."
            )

    def restore(self, get_batch: Callable[[], Any], *, to_train: bool = True) -> Checkpoint | None:
        """Build the module and load it. Returns the native checkpoint, if one was read now."""
        module = self._module
        newest_file: object = self._newest_file()
        is_stale = self._seen is _UNSEEN or newest_file not in (None, self._seen)
        if self._seen is not _UNSEEN and self._is_rank_zeros_copy():
            is_stale = False
        found = read_newest(self.folder) if is_stale and self.folder else None
        if found:
            # The position in the input comes first, since building takes a batch from there.
            before, progress = module.run_progress, RunProgress.from_checkpoint(found[1])
            module.run_progress = progress
            try:
                module.ensure_built(get_batch)
                try:
                    load_snapshot(module, found[1], found[0])
                except OtherOptimizersError:
                    if to_train:
                        raise
                    load_snapshot(module, found[1], found[0], optimizers=False)
                    newest_file = _UNSEEN  # so that training later meets the same error
            except BaseException:
                module.run_progress = before
                raise
            progress.optimizer_states = module.run_progress.optimizer_states
            progress.scheduler_states = module.run_progress.scheduler_states
            module.run_progress = progress  # the input that was opened to build has moved this one
            logger.info("Resuming from %s.", found[0])
        elif is_stale and self.folder and holds_checkpoint(self.folder):
            self._import_tf_run(self.folder, get_batch)
        else:
            module.ensure_built(get_batch)
            if is_stale and self._warm_start and not module.global_step:
                self._warm_start(get_batch())
            module.ensure_started(get_batch)
            is_fresh = not module.global_step and module.tf_import is None
            if is_stale and is_fresh and self.folder and not to_train:
                warnings.warn(
                    f"{self.folder} holds no checkpoint, so the module's weights are used as they "
                    "are. Check model_dir, or train first.",
                    TorchportWarning,
                    stacklevel=2,
                )
        self._seen = newest_file
        return found[1] if found else None

    def _import_tf_run(self, folder: Path, get_batch: Callable[[], Any]) -> None:
        module = self._module
        if module.last_loss is not None:  # what it has trained since was never saved here
            module.run_progress = RunProgress()
            module.reset_optimizers()
        module.ensure_built(get_batch)
        self.tf_report = module.import_tf_checkpoint(folder, get_batch(), **self.tf_options)
        module.ensure_started(get_batch)
        logger.info("Continuing from TensorFlow's step %d.", module.global_step)

    def save(self, path: StrPath | None, keep: int | None) -> Path:
        step = self._module.global_step
        if path is None and self.folder is not None:
            target = checkpoint_path(self.folder, step)
        elif path is None:
            raise ConfigError("There is no model_dir to save into. Give a path.")
        else:
            target = as_path(path)
        checkpoint = take_snapshot(self._module)
        if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            if path is None:
                with self.lock:
                    self.lock.acquire()
                    write_step(checkpoint, target.parent, step, keep)
            else:
                write_checkpoint(checkpoint, target)
        self.trust_module()
        return target

    def trust_module(self) -> None:
        """Note that the module is at least as new as the files."""
        self._seen = self._newest_file()

    def distrust_module(self) -> None:
        """Make the next call load from the files again."""
        self._seen = _UNSEEN
        self._module.run_progress.open_input = None

    def _is_rank_zeros_copy(self) -> bool:
        """Whether the newest file is one that rank 0 wrote of the state that this rank has too."""
        if not (self.folder and rank_zero_only.rank):  # type: ignore[attr-defined]
            return False
        return max(list_checkpoints(self.folder), default=None) == self._module.global_step

    def _newest_file(self) -> tuple[int, str] | None:
        found = list_checkpoints(self.folder) if self.folder else {}
        if not found:
            return None
        with suppress(FileNotFoundError):  # a trainer beside us has just replaced it
            return max(found), version(found[max(found)])
        return max(found), ""


def _checked_folder(folder: Path) -> Path:
    """Refuse the names of a checkpoint, under which a new run would silently start."""
    if is_folder(folder):
        return folder
    if is_file(folder):
        raise ConfigError(f"model_dir must be a folder, and {folder} is a file.")
    is_native_step = re.fullmatch(rf"{PREFIX}-\d+", folder.name)
    if is_prefix(folder) or (is_native_step and is_file(with_ending(folder, ".ckpt"))):
        raise ConfigError(
            f"model_dir must be a folder, and {folder} is a checkpoint's prefix. Give "
            f"{folder.parent} to continue that run."
        )
    return folder


def load_any(
    module: StepLogic,
    path: StrPath,
    get_batch: Callable[[], Any],
    tf_options: Mapping[str, Any],
    *,
    optimizers: bool,
) -> None:
    """Load a native or a TensorFlow checkpoint. Evaluating and predicting need no optimizers."""
    module.ensure_built(get_batch)
    if is_native(path):
        load_snapshot(module, read_checkpoint(path), path, optimizers=optimizers)
    else:
        options = tf_options if optimizers else {**tf_options, "optimizer": None}
        module.import_tf_checkpoint(path, get_batch(), **options)
