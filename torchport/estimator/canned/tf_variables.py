"""The name that TensorFlow gives each of a canned network's variables."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchport.estimator.canned.networks import DNN, CannedNetwork, HiddenLayer
from torchport.feature_column.dense import EmbeddingColumn
from torchport.feature_column.layers import LinearModel
from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.roles import Kind, classify
from torchport_compat.errors import ConfigError, printable
from torchport_compat.printing import first_lines

_INPUT_LAYER, _LINEAR_MODEL = "dnn/input_from_feature_columns/input_layer", "linear/linear_model"
_BATCH_NORM = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


class _Variable(NamedTuple):
    names: tuple[str, ...]  # TensorFlow 1.15's, then those of other versions
    tensor: Tensor
    is_kernel: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(reversed(self.tensor.shape) if self.is_kernel else self.tensor.shape)


def name_map(network: CannedNetwork, checkpoint: Checkpoint, *, strict: bool) -> dict[str, Any]:
    """A map for `load_tf_checkpoint` that settles every variable, so that none is guessed.

    Raises:
        ConfigError: With `strict`, if the checkpoint is of other columns or layers.
    """
    paths = {id(t): path for path, t in [*network.named_parameters(), *network.named_buffers()]}
    weights = {name for name, role in classify(checkpoint).items() if role.kind is Kind.WEIGHT}
    rules, keep, problems = [], [], []
    for variable in _variables(network):
        if (path := paths.pop(id(variable.tensor), None)) is None:
            continue  # a shared table, which has had its turn
        name = next((name for name in variable.names if name in checkpoint), None)
        if name is not None and checkpoint.info(name).shape == variable.shape:
            transform = "transpose" if variable.is_kernel else "none"
            rules.append({"from": name, "to": path, "transform": transform})
            weights.discard(name)
            continue
        keep.append(path)
        found = "is not there" if name is None else f"has {list(checkpoint.info(name).shape)}"
        problems.append(f"{name or variable.names[0]} needs {list(variable.shape)}, and {found}")
    named = {name for variable in _variables(network) for name in variable.names}
    others = [name for name in sorted(weights - named) if name.startswith(("dnn/", "linear/"))]
    problems += [f"{name} is there, and no column or layer takes it" for name in others]
    if strict and problems:
        lines = "\n  ".join(first_lines(list(map(printable, problems)), 12))
        raise ConfigError(
            f"{checkpoint.path} is not a run of this estimator:\n  {lines}\nGive the class, the "
            "columns and the sizes that the run had. `torchport translate` drafts them."
        )
    return {"rules": rules, "keep": keep, "ignore": sorted(weights)}


def averages_by_default(checkpoint: Checkpoint) -> bool:
    """Whether it is of TensorFlow 2's classes, with Keras's slots, or of `tf.contrib.learn`'s."""
    return any(name.startswith("training/") or name.endswith("/biases") for name in checkpoint)


def _variables(network: CannedNetwork) -> Iterator[_Variable]:
    if network.dnn is not None:
        yield from _dnn_variables(network.dnn)
    if network.linear is not None:
        yield from _linear_variables(network.linear)


def _dnn_variables(dnn: DNN) -> Iterator[_Variable]:
    for name, table in dnn.input_layer.tables().items():
        yield _table(_INPUT_LAYER, name, table.weight)
    for number, layer in enumerate(dnn.hidden):
        assert isinstance(layer, HiddenLayer)
        scope = f"dnn/hiddenlayer_{number}"
        yield from _dense(scope, layer.dense)
        for theirs, ours in _BATCH_NORM.items() if layer.batch_norm is not None else ():
            name = f"{scope}/batchnorm_{number}/{theirs}"
            yield _Variable((name,), getattr(layer.batch_norm, ours))
    yield from _dense("dnn/logits", dnn.logits)


def _linear_variables(linear: LinearModel) -> Iterator[_Variable]:
    for name, table in linear.tables().items():
        yield _table(_LINEAR_MODEL, name, table.weight)
    uses: Counter[str] = Counter()
    for column, layer in linear.column_weights():
        # Columns that share a table take its name as their scope, numbered after the first.
        name = column.table.name if isinstance(column, EmbeddingColumn) else column.name
        scopes = _scopes(f"{name}_{uses[name]}" if uses[name] else name) + _scopes(column.name)
        uses[name] += 1
        names = tuple(f"{_LINEAR_MODEL}/{scope}/weights" for scope in scopes)
        yield _Variable(names, layer.weight, isinstance(layer, nn.Linear))
    yield _Variable((f"{_LINEAR_MODEL}/bias_weights",), linear.bias)


def _table(scope: str, name: str, weight: Tensor) -> _Variable:
    names = [f"{scope}/{each}/embedding_weights" for each in _scopes(name)]
    return _Variable((*names, f"{scope}/{name}", name), weight)


def _dense(scope: str, layer: nn.Linear) -> Iterator[_Variable]:
    yield _Variable((f"{scope}/kernel", f"{scope}/weights"), layer.weight, is_kernel=True)
    yield _Variable((f"{scope}/bias", f"{scope}/biases"), layer.bias)


def _scopes(name: str) -> list[str]:
    """A column's scope: its name, TensorFlow 2's spelling, or the old linear model's last part."""
    return [name, re.sub(r"[^A-Za-z0-9_.\-]", "_", name), name.rpartition("/")[2]]
