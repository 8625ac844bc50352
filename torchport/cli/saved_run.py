"""What `torchport fit` leaves beside the checkpoints, so that `torchport export` needs no more."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from torchport.cli.configuration import Configuration, importing_from
from torchport.cli.examples import make_example, parse_shape
from torchport.cli.factory import RUN_RECORD
from torchport.runtime import StepCallback, StepModule
from torchport.trainers import BaseTrainer
from torchport_compat.documents import read_settings
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.files import write_text
from torchport_compat.printing import listed
from torchport_compat.torch_utils.state import dry_run
from torchport_compat.torch_utils.trees import leaves, leaves_with_paths, map_leaves

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SavedRun:
    """The record of a run's last `torchport fit`.

    Attributes:
        config: The resolved configuration. The record holds its name within the run's folder.
        working_directory: What the configuration's relative paths start from.
        import_paths: Where its class paths were found.
        stated_model: The `model` section of the first file given, before any override.
        inputs: The network's arguments, with `--input-shape`'s text in place of each tensor.
            None if they hold anything but tensors and numbers.
    """

    config: Path
    working_directory: str
    import_paths: list[str]
    stated_model: str
    inputs: Any

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """The record of a run, given its folder or a file in it."""
        file = (path if path.is_dir() else path.parent).resolve() / RUN_RECORD
        if not file.exists():
            return None
        record = read_settings(file)
        try:
            if record.pop("format_version") > FORMAT_VERSION:
                raise ConfigError(f"A newer torchport wrote {file}. Upgrade torchport.")
            return cls(**{**record, "config": file.with_name(record["config"])})
        except (KeyError, TypeError) as error:
            raise ConfigError(
                f"{file} is damaged ({error!r}). Remove it, and give --config."
            ) from error

    def write(self, resolved: Mapping[str, Any]) -> None:
        write_text(self.config, yaml.safe_dump(resolved, sort_keys=False))
        record = {"format_version": FORMAT_VERSION, **asdict(self), "config": self.config.name}
        write_text(self.config.with_name(RUN_RECORD), json.dumps(record, indent=1) + "\n")

    def example_inputs(self) -> Any:
        """Made-up arguments of the recorded shapes, or None."""
        inputs = map_leaves(
            lambda x: make_example(parse_shape(x)) if isinstance(x, str) else x, self.inputs
        )
        return tuple(inputs) if isinstance(inputs, list) else inputs


class SaveRun(StepCallback):
    """Writes the record at the first batch, by when the folder's checkpoint is known to fit."""

    def __init__(self, folder: Path, configuration: Configuration, import_paths: list[str]) -> None:
        self._folder, self._import_paths = folder, import_paths
        self._resolved = {**configuration.resolved, "model_dir": str(folder)}
        self._stated_model = _stated_model(configuration.documents[0])
        self._is_saved = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, *_: Any) -> None:
        if self._is_saved:
            return
        self._is_saved, inputs = True, _shapes(_network_inputs(pl_module, batch))
        if not trainer.is_global_zero:
            return
        config = self._folder / "config.yaml"
        if earlier := SavedRun.find(self._folder):
            config = earlier.config
        elif config.exists():  # the user's own, or a TensorFlow run's
            config = config.with_name("torchport-config.yaml")
        run = SavedRun(config, str(Path.cwd()), self._import_paths, self._stated_model, inputs)
        run.write(self._resolved)


@contextmanager
def configured_module(config: Path | None, run: SavedRun | None) -> Iterator[LightningModule]:
    """The untrained module of a file for `torchport fit`, or else that of a saved run.

    If the file is the one that the run started from, the flags of that call apply too.
    """
    folders = [] if config is None else [config.resolve().parent]
    if run is not None:  # the run and its code may have moved together
        folders += [*map(Path, run.import_paths), run.config.parent.parent]
    with importing_from(folders):
        if config is not None:
            document = read_settings(config)
            if run is None or _stated_model(document) != run.stated_model:
                given = _model_alone(document, config)
                if run is not None:
                    _warn_of_differences(given.resolved["model"], config, run)
                yield given.model
                return
        assert run is not None
        with chdir(run.working_directory if Path(run.working_directory).is_dir() else "."):
            module = _model_alone(read_settings(run.config), run.config).model
        yield module


def _model_alone(document: Mapping[str, Any], source: Path) -> Configuration:
    wanted = {key: document[key] for key in ("model", "seed_everything") if key in document}
    return Configuration([wanted], source=source)


def _stated_model(document: Mapping[str, Any]) -> str:
    return yaml.safe_dump(document.get("model"), sort_keys=False)


def _warn_of_differences(model: Any, config: Path, run: SavedRun) -> None:
    given, used = (dict(leaves_with_paths(m)) for m in (model, read_settings(run.config)["model"]))
    if keys := [".".join(map(str, k)) for k in given | used if given.get(k) != used.get(k)]:
        warnings.warn(
            f"{config} differs from the run's own {run.config.name} in the model's {listed(keys)}. "
            "Leave --config out to export what was trained.",
            TorchportWarning,
            stacklevel=2,
        )


def _network_inputs(module: StepModule, batch: Any) -> Any:
    inputs = module.example_inputs(batch)
    if not (isinstance(module, BaseTrainer) and inputs[0] is batch):
        return inputs
    # No entry is named after a parameter, so only make_losses knows what the network gets.
    calls: list[tuple[Any, ...]] = []
    with (
        dry_run(module),
        module.model.register_forward_pre_hook(lambda _, args: calls.append(args)),
    ):
        module.evaluate_batch(batch)
    return calls[0] if calls and calls[0] else None


def _shapes(inputs: Any) -> Any:
    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return f"{','.join(map(str, leaf.shape))}:{str(leaf.dtype).removeprefix('torch.')}"

    def is_plain(leaf: Any) -> bool:
        if isinstance(leaf, Tensor):
            return leaf.ndim > 0 and leaf.numel() > 0
        return isinstance(leaf, int | float | None)

    if not all(map(is_plain, leaves(inputs, is_dataclass))):
        return None
    return map_leaves(describe, inputs)
