"""What a trainer initializes, saves and restores."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchport.runtime import lightning_internals
from torchport.runtime.checkpointing.files import Checkpoint, is_native, read_checkpoint
from torchport.runtime.checkpointing.module_state import load_snapshot
from torchport.runtime.checkpointing.partial import match_slots
from torchport.runtime.front_end import FrontEnd
from torchport.trainers.parameters import parameter_names
from torchport_compat import open_checkpoint
from torchport_compat.errors import CheckpointError, ConfigError
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path

if TYPE_CHECKING:
    from torchport.migrate import LoadReport

_PREFIX = "model."
_LAYOUT = "optimizer_parameters"  # in a checkpoint: whose slots each optimizer's state holds


class TrainerCheckpointing(FrontEnd):
    """The part of `BaseTrainer` that deals with checkpoints.

    A variable is an entry of `model.state_dict()`. Its slots are saved and restored if it is.

    Attributes:
        tf_report: What mapped to what, once a TensorFlow checkpoint has been loaded.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.automatic_optimization = False  # step 0 is idle, and the losses may take turns
        self.model = model
        self.tf_report: LoadReport | None = None
        self._start_from: tuple[StrPath, bool, dict[str, Any]] | None = None
        self._has_callback_states = False

    def get_init_variables(self) -> Iterable[str]:
        """The variables that the trainer looks after: those without `__noinit__` in their name."""
        return [name for name in self.model.state_dict() if "__noinit__" not in name]

    def get_checkpoint_variables(self) -> Iterable[str]:
        """The variables that go into a checkpoint."""
        return self.get_init_variables()

    def get_restore_variables(self) -> Iterable[str]:
        """The variables that are read from a checkpoint. The others keep their values."""
        return self.get_init_variables()

    def initialize(
        self, checkpoint_path: StrPath | None = None, *, retrain: bool = False, **options: Any
    ) -> None:
        """Start from a checkpoint's weights, slots and step, or else from newly drawn weights.

        The file is read when the first batch arrives, since that shows what the optimizers are.
        A run that resumes from a checkpoint of its own does not read it.

        Args:
            checkpoint_path: An edflow TensorFlow checkpoint or a native one, or its folder. With
                None, the layers' `reset_parameters` set the variables of `get_init_variables`.
            retrain: Count from step 0 again, as edflow's `--retrain` did.
            **options: For `load_tf_checkpoint`, such as `name_map`.
        """
        if checkpoint_path is None:
            self._start_afresh()
            return
        if not (is_native(checkpoint_path) and as_path(checkpoint_path).exists()):
            with open_checkpoint(checkpoint_path):  # a wrong path should fail here, not later
                pass
        self._start_from = (checkpoint_path, retrain, options)

    def ensure_started(self, get_batch: Callable[[], Any]) -> None:
        if self._start_from is None:
            super().ensure_started(get_batch)
            return
        path, retrain, options = self._start_from
        if is_native(path):
            self._load_native(path, retrain)
        else:
            self.import_tf_checkpoint(path, get_batch(), **options)
        self._start_from = None
        if retrain:
            self.global_step = 0
        self._after_restoring()

    def on_fit_start(self) -> None:
        if self._has_callback_states:  # such as a recipe's masks
            self._has_callback_states = False
            for callback in lightning_internals.callbacks(self.trainer):
                if state := self.run_progress.callback_states.get(callback.state_key):
                    callback.load_state_dict(state)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        left_out = self._left_out("checkpoint")
        for name in left_out:
            checkpoint["state_dict"].pop(_PREFIX + name, None)
        if states := checkpoint.get("optimizer_states"):
            layout = checkpoint[_LAYOUT] = parameter_names(self.model, self.named_optimizers)
            for state, names in zip(states, layout.values(), strict=True):
                state["state"] = {
                    i: s for i, s in state["state"].items() if names[i] not in left_out
                }

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self._is_built:  # as in load_from_checkpoint, which has no batch and takes no slots
            checkpoint.pop("optimizer_states", None)
        self.adapt_checkpoint(checkpoint)
        super().on_load_checkpoint(checkpoint)
        self._start_from = None  # a run that resumes has had its start
        self._after_restoring()

    def adapt_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Put the model's own values in place of those that are not to be restored."""
        own, kept = self.model.state_dict(), self._left_out("restore")
        weights = checkpoint["state_dict"]
        if type(self).get_restore_variables is not TrainerCheckpointing.get_restore_variables:
            for name in [n for n in weights if n.startswith(_PREFIX)]:
                if name.removeprefix(_PREFIX) not in own:  # the model has since lost this part
                    del weights[name]
        unsaved = self._left_out("checkpoint")
        for name in kept | {name for name in unsaved if _PREFIX + name not in weights}:
            weights[_PREFIX + name] = own[name]
        if self._is_built and checkpoint.get("optimizer_states") and _LAYOUT in checkpoint:
            self._match_slots_by_name(checkpoint, kept)

    def _refuse_retraining_in(self, folder: Path | None) -> None:
        if folder is None or self._start_from is None:
            return
        path, retrain, _ = self._start_from
        source = as_path(path).resolve()
        if retrain and is_native(path) and folder.resolve() in (source, source.parent):
            raise ConfigError(
                f"Retraining in {folder} would mix the new run's checkpoints with those that it "
                "starts from. Give the new run another folder."
            )

    def _match_slots_by_name(self, checkpoint: Checkpoint, kept: set[str]) -> None:
        layout = parameter_names(self.model, self.named_optimizers)
        saved_layout = checkpoint[_LAYOUT]
        saved = dict(zip(saved_layout, checkpoint["optimizer_states"], strict=True))
        states = []
        for key, names in layout.items():
            saved_names = saved_layout.get(key, ())
            known = {*saved_names, *kept}
            if absent := [name for name in names if name not in known]:
                raise CheckpointError(
                    f"In the checkpoint no optimizer {key!r} trains {absent[0]}; its optimizers "
                    f"are {list(saved_layout)}. Use the losses that it was saved with, or load "
                    "only its 'state_dict'."
                )
            state = self.named_optimizers[key].state_dict()
            if key in saved:
                group = {**saved[key]["param_groups"][0], "params": list(range(len(names)))}
                found = match_slots(saved[key]["state"], saved_names, names, kept)
                state = {"state": found, "param_groups": [group]}
            states.append(state)
        checkpoint.update({"optimizer_states": states, _LAYOUT: layout})

    def _load_native(self, path: StrPath, retrain: bool) -> None:
        # The input may be open already, so the position in it stays ours.
        progress = self.run_progress
        load_snapshot(self, read_checkpoint(path), path)
        loaded, self.run_progress = self.run_progress, progress
        progress.step, progress.tf_import = loaded.step, loaded.tf_import
        if not retrain:
            progress.callback_states, self._has_callback_states = loaded.callback_states, True

    def _start_afresh(self) -> None:
        left_out = self._left_out("init")
        kept = {
            name: value.clone()
            for name, value in self.model.state_dict().items()
            if name in left_out and isinstance(value, Tensor)
        }
        with torch.no_grad():
            for layer in self.model.modules():
                getattr(layer, "reset_parameters", lambda: None)()
        self.model.load_state_dict(kept, strict=False)
        self.reset_optimizers()
        self.run_progress, self._start_from = type(self.run_progress)(), None
        self._after_restoring()

    def _left_out(self, purpose: str) -> set[str]:
        """The variables that `get_<purpose>_variables` does not list."""
        method = f"get_{purpose}_variables"
        names = set(getattr(self, method)())
        if unknown := names - self.model.state_dict().keys():
            stray = unknown.pop()
            found = repr(stray) if isinstance(stray, str) else f"a {type(stray).__name__}"
            raise ConfigError(f"{method} must return keys of model.state_dict(), not {found}.")
        return self.model.state_dict().keys() - names

    def _after_restoring(self) -> None:
        """Called when the step has jumped."""
