"""`torchport fit`: LightningCLI reads the configuration, and an estimator trains."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchport_compat.documents import read_settings
from torchport_compat.errors import ConfigError, printable
from torchport_compat.paths import as_path

if TYPE_CHECKING:
    from torchport.cli.configuration import Configuration


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        required=True,
        action="append",
        type=as_path,
        help="a file with model, data and trainer sections; if repeated, later files take "
        "precedence",
    )
    parser.epilog = (
        "You can override any key with a flag, such as --trainer.max_steps=500. --print_config "
        "prints the combined configuration without training."
    )
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> None:
    files: list[Path] = args.config
    documents = list(map(read_settings, files))  # a bad file fails before torch takes seconds

    from torchport.cli.configuration import Configuration, importing_from
    from torchport.cli.saved_run import SavedRun

    saved = SavedRun.find(files[0])
    folders = [*(file.resolve().parent for file in files), *(saved.import_paths if saved else ())]
    with importing_from(folders) as import_paths:
        configuration = Configuration(documents, args.overrides, source=files[-1])
        _fit(configuration, files[-1], import_paths)


def _fit(configuration: "Configuration", file: Path, import_paths: list[str]) -> None:
    from lightning.pytorch import Callback

    from torchport import Estimator, adanet
    from torchport.adanet.scoring import unscoped
    from torchport.cli.saved_run import SaveRun
    from torchport.runtime import RunConfig, StepModule
    from torchport.runtime.data_module import ValidationSchedule, defines

    module, data, settings = (
        configuration.model,
        configuration.datamodule,
        configuration.config_init,
    )
    if not isinstance(module, StepModule):
        raise ConfigError(f"{file}: model must be one of torchport's modules.")
    if settings["ckpt_path"] is not None:
        raise ConfigError(
            f"{file}: torchport fit resumes from the newest checkpoint in model_dir, and takes no "
            "ckpt_path. To start from another, copy it into an empty model_dir."
        )
    options = {"keep_freed_memory": True, **configuration.trainer_options}  # the process is ours
    limits = _take_limits(options)
    root, saves = options.pop("default_root_dir", None), options.pop("enable_checkpointing", True)
    folder = settings["model_dir"] or ((root or f"{file.stem}-run") if saves else None)
    if steps := int(options.pop("fast_dev_run", 0)):  # a trial, which must leave the run alone
        folder, limits = None, {"steps": steps}
        options |= {"val_check_interval": steps, "check_val_every_n_epoch": None}
        options |= {"limit_val_batches": steps, "logger": False, "callbacks": None}
    hooks: list[Callback] = []
    if folder is not None:
        hooks.append(SaveRun(as_path(folder), configuration, import_paths))
    validation = ValidationSchedule(options.pop("limit_val_batches", None))
    if defines("val_dataloader", module, data):
        hooks.append(validation)
    if isinstance(seed := settings["seed_everything"], int) and not isinstance(seed, bool):
        options["seed"] = seed
    config = RunConfig.load({**options, **(settings["run_config"] or {})})

    if data is None and not defines("train_dataloader", module):
        raise ConfigError(f"{file} needs a data section, such as torchport.runtime.NpzData.")
    estimator = (
        adanet.Estimator.from_iteration(module, folder, config)
        if isinstance(module, adanet.Iteration)
        else Estimator(module, folder, config)
    )
    estimator.train(module.train_dataloader if data is None else data, hooks, **limits)
    if validation.last_results:
        results = unscoped(validation.last_results)  # without those of a search's every candidate
        values = ", ".join(f"{name} {value:.6g}" for name, value in results.items())
        print(printable(f"Validation at step {validation.last_step}: {values}"))
    print(
        f"Step {estimator.module.global_step}: {estimator.latest_checkpoint() or 'no checkpoint'}"
    )


def _take_limits(trainer_options: dict[str, Any]) -> dict[str, Any]:
    steps, epochs = trainer_options.pop("max_steps", None), trainer_options.pop("max_epochs", None)
    for name in trainer_options.keys() & {"limit_train_batches", "overfit_batches"}:
        raise ConfigError(
            f"torchport fit takes no trainer.{name}, since a run resumes at its position in the "
            "whole input. Give trainer.max_steps, or shorten the input."
        )
    # -1 is Lightning's word for no limit.
    if epochs == -1 or (epochs is None and "max_time" in trainer_options):
        return {"max_steps": sys.maxsize if steps is None else steps}
    return {"max_steps": steps, "max_epochs": epochs}
