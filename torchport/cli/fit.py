"""`torchport fit`: LightningCLI reads the configuration, and the Engine trains."""

import argparse
import inspect
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from torchport_compat.checks import count
from torchport_compat.documents import read_settings
from torchport_compat.errors import ConfigError, TorchportError

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule
    from lightning.pytorch.cli import LightningCLI

_REPORT_LINES = (
    "Does not validate",
    "Subtypes:",
    "Errors:",
    "Given value",
    "Expected a <class 'None",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c", "--config", required=True, type=Path, help="a file with model, data and trainer"
    )
    parser.epilog = "Any key of the file may follow as a flag, such as --trainer.max_steps=500."
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    from torchport.runtime import Engine, RunConfig, StepModule

    cli = _instantiate(args.config, args.overrides)
    module, data, settings = cli.model, cli.datamodule, cli.config_init
    if not isinstance(module, StepModule):
        raise ConfigError(f"{args.config}: model must be one of torchport's modules.")
    options = dict(cli.trainer_options)  # type: ignore[attr-defined]
    steps, epochs = options.pop("max_steps", None), options.pop("max_epochs", None)
    if epochs == -1:  # Lightning's word for no limit
        epochs, steps = None, sys.maxsize if steps is None else steps
    folder = options.pop("default_root_dir", None)
    saves = options.pop("enable_checkpointing", True)
    folder = settings["model_dir"] or ((folder or f"{args.config.stem}-run") if saves else None)
    options.pop("limit_val_batches", None)  # no validation loader is run
    if isinstance(seed := settings["seed_everything"], int) and not isinstance(seed, bool):
        options["seed"] = seed
    config = RunConfig.load({**options, **(settings["run_config"] or {})})

    source = module if data is None else data
    if data is None and not _has_own_data(module):
        raise ConfigError(f"{args.config} needs a data section, such as torchport.runtime.NpzData.")
    source.prepare_data()
    source.setup("fit")
    engine = Engine(module, folder, config)
    if epochs is not None:  # the file states the whole run, so a second call must not add to it
        engine.restore(source.train_dataloader)
        epochs -= module.run_progress.epoch
    if epochs is None or epochs > 0:
        engine.train(source.train_dataloader, max_steps=steps, epochs=epochs)
    print(f"Step {module.global_step}: {engine.latest_checkpoint() or 'no checkpoint'}")


def build_module(config: Path) -> "LightningModule":
    """The module that a `torchport fit` configuration describes."""
    module: LightningModule = _instantiate(config, [], only={"model", "seed_everything"}).model
    return module


def _has_own_data(module: "LightningModule") -> bool:
    from lightning.pytorch import LightningModule

    return type(module).train_dataloader is not LightningModule.train_dataloader


def _instantiate(
    config: Path, overrides: Sequence[str], only: set[str] | None = None
) -> "LightningCLI":
    from lightning.pytorch import LightningDataModule, LightningModule, Trainer
    from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

    from torchport.runtime.trainer_factory import quiet_lightning

    class Reader(LightningCLI):
        def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
            parser.add_argument("--model_dir", type=str | None, default=None)
            parser.add_argument("--run_config", type=dict[str, Any] | None, default=None)

        def instantiate_classes(self) -> None:
            # jsonargparse cannot pass an argument of this name, which SparseML's params have.
            class_type = self.config.pop("model.init_args.class_type", None)
            super().instantiate_classes()
            if class_type is not None:
                self.model.class_type = class_type

        def instantiate_trainer(self, **kwargs: Any) -> Any:
            usual = inspect.signature(Trainer).parameters
            given = self._get(self.config_init, "trainer", default={})
            # RunConfig's default for these is not Lightning's, so a stated "auto" must count.
            stated = {k for k in ("accelerator", "devices") if _is_stated(k, settings, overrides)}
            self.trainer_options = {
                k: v for k, v in vars(given).items() if k in stated or v != usual[k].default
            }

    settings = {k: v for k, v in read_settings(config).items() if only is None or k in only}
    trainer = settings["trainer"] = settings.get("trainer") or {}
    if isinstance(trainer, dict) and isinstance(trainer.get("max_steps"), float):  # as in 1e5
        trainer["max_steps"] = count("max_steps", trainer["max_steps"])
    sys.path[:0] = [str(config.resolve().parent), str(Path.cwd())]  # for the user's class paths
    try:
        with quiet_lightning():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter is intended")
            warnings.filterwarnings("ignore", category=DeprecationWarning)  # Lightning's own calls
            return Reader(
                LightningModule,
                LightningDataModule if "data" in settings else None,
                subclass_mode_model=True,
                subclass_mode_data=True,
                save_config_callback=None,
                seed_everything_default=False,
                auto_configure_optimizers=False,
                parser_kwargs={"exit_on_error": False},
                args=["--config", yaml.safe_dump(settings, sort_keys=False), *overrides],
                run=False,
            )
    except (argparse.ArgumentError, ValueError) as error:
        raise ConfigError(f"{config}: {_first_cause(error)}") from error


def _is_stated(option: str, settings: dict[str, Any], overrides: Sequence[str]) -> bool:
    flags = {override.partition("=")[0] for override in overrides}
    return option in settings["trainer"] or f"--trainer.{option}" in flags


def _first_cause(error: BaseException) -> str:
    """jsonargparse buries an error under a report on each type that it tried."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, TorchportError):
        cause = cause.__cause__ or cause.__context__
    lines = (line.strip(" -") for line in str(cause or error).splitlines())
    return "\n".join(line for line in lines if not line.startswith(_REPORT_LINES))
