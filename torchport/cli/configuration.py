"""The configuration of `torchport fit`, as LightningCLI resolves and instantiates it."""

import argparse
import inspect
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jsonargparse
import torch
import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from torchport.runtime.trainer_factory import quiet_lightning
from torchport_compat.checks import count
from torchport_compat.documents import Loader
from torchport_compat.errors import ConfigError, TorchportError
from torchport_compat.files import StrPath
from torchport_compat.paths import is_local
from torchport_compat.torch_utils.rng import preserve_rng

_RUN_CONFIG_DEFAULTS = {"accelerator": "cpu", "devices": 1}  # where they are not Lightning's
_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
# LightningCLI's own calls draw these, and torchport requires version 4.
_NOTICES_OF_JSONARGPARSE_5 = r"(?s).*(JsonargparseDeprecationWarning|in v5\.0\.0)"
_STRICT_YAML = "torchport_yaml"


def _load_strictly(text: str) -> Any:
    """Hold flags, and the files that they or a section name, to the rules of the main file."""
    load = jsonargparse.get_loader("yaml")
    if not isinstance(value := load(text), dict | list):
        return value
    try:
        tree: Any = yaml.compose(text, Loader)
        return load(yaml.serialize(tree))
    except yaml.MarkedYAMLError as error:  # jsonargparse would catch it, or a ValueError
        raise TorchportError(f"In {text.strip()[:200]!r}: {error.problem}.") from error


def _dump(value: Any) -> str:
    return yaml.safe_dump(value, allow_unicode=True, sort_keys=False)


jsonargparse.set_loader(_STRICT_YAML, _load_strictly, (yaml.YAMLError,))
jsonargparse.set_dumper(_STRICT_YAML, _dump)


class Configuration(LightningCLI):
    """Makes the model, the data and the Trainer's arguments, but no Trainer.

    Args:
        documents: The files' contents. A later one overrides an earlier one.
        overrides: Flags, which override them all.
        source: The file to name in an error.

    Attributes:
        documents: As given.
        resolved: Every setting as plain data, defaults and flags included.
        trainer_options: The `trainer` section, without the values that are the Trainer's defaults.
    """

    def __init__(
        self,
        documents: Sequence[Mapping[str, Any]],
        overrides: Sequence[str] = (),
        *,
        source: object,
    ) -> None:
        self.documents = documents
        files = [f"--config={yaml.safe_dump(_tidied(each), sort_keys=False)}" for each in documents]
        try:
            with quiet_lightning():
                warnings.filterwarnings("ignore", _NOTICES_OF_JSONARGPARSE_5)
                super().__init__(
                    LightningModule,
                    subclass_mode_model=True,
                    save_config_callback=None,
                    trainer_defaults=dict(_RUN_CONFIG_DEFAULTS),
                    seed_everything_default=False,
                    parser_kwargs={
                        "exit_on_error": False,
                        "prog": "torchport fit",
                        "parser_mode": _STRICT_YAML,
                    },
                    args=[*files, *overrides],
                    run=False,
                )
        except (argparse.ArgumentError, ValueError) as error:
            raise ConfigError(f"{source}: {_own_cause(error) or error}") from error

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--model_dir", type=str | None, default=None)
        parser.add_argument("--run_config", type=dict[str, Any] | None, default=None)
        # A stock LightningCLI saves these two with its configuration.
        parser.add_argument("--ckpt_path", type=str | None, default=None)
        parser.add_argument("--weights_only", type=bool | None, default=None)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)  # Lightning's would warn that sys.argv is not empty

    def instantiate_classes(self) -> None:
        self.resolved = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        # jsonargparse cannot pass an argument of this name, which SparseML's params have.
        class_type = self.config.pop("model.init_args.class_type", None)
        if class_type == "multi" and "model.init_args.multi_label" in self.config:
            self.config["model.init_args.multi_label"] = True  # which checkpoints then record
        try:
            super().instantiate_classes()
        finally:  # also if Lightning has failed to make that optimizer, for want of parameters
            model = vars(self).get("model")
            if model and self.config.get("optimizer") and not model.automatic_optimization:
                raise ConfigError(
                    f"{type(model).__name__} makes and steps its optimizers itself. Leave the "
                    "optimizer section out."
                )
        if class_type is not None:
            self.model.class_type = class_type

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        usual = {name: each.default for name, each in inspect.signature(Trainer).parameters.items()}
        usual |= _RUN_CONFIG_DEFAULTS
        given = vars(self.config_init["trainer"])
        self.trainer_options = {name: v for name, v in given.items() if v != usual[name]}


@contextmanager
def importing_from(folders: Iterable[StrPath]) -> Iterator[list[str]]:
    """Find class paths in these folders and the working one. Also undoes `seed_everything`."""
    paths = list(dict.fromkeys(map(str, [*filter(is_local, folders), Path.cwd()])))
    search_path, variables = (
        list(sys.path),
        {name: os.environ.get(name) for name in _SEED_VARIABLES},
    )
    sys.path[:0] = paths
    try:
        with preserve_rng(torch.device("cpu")):
            yield paths
    finally:
        sys.path[:] = search_path
        for name, value in variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _tidied(document: Mapping[str, Any]) -> dict[str, Any]:
    trainer = document.get("trainer") or {}
    if isinstance(trainer, dict) and isinstance(trainer.get("max_steps"), float):  # as in 1e5
        trainer = {**trainer, "max_steps": count("max_steps", trainer["max_steps"])}
    return {**document, "trainer": trainer}


def _own_cause(error: BaseException | None) -> TorchportError | None:
    """jsonargparse buries a constructor's error under a report on each type that it tried."""
    while error is not None and not isinstance(error, TorchportError):
        error = error.__cause__ or error.__context__
    return error
