"""Replaying the steps of training that the recorder took."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchport.migrate.verification.activations import to_array
from torchport.migrate.verification.difference import Array, difference
from torchport.migrate.verification.recording import RecordedTraining
from torchport.migrate.verification.report import Comparison
from torchport.migrate.verification.running import to_tensor
from torchport.migrate.verification.unused import add_noise
from torchport_compat.errors import ConfigError
from torchport_compat.printing import listed
from torchport_compat.torch_utils.precision import full_precision
from torchport_compat.torch_utils.state import device_of, preserve_state

TrainStep = Callable[..., Tensor | float | None]

_UPDATE_TOLERANCE = 1e-2  # of the variable's largest update
_MANY = 0.25  # of its samples. A tie or a kink can send a few of them another way
_ROUNDING = 1e-6  # of its largest value
_NO_EFFECT = 1e-5  # on the loss


class Replay(NamedTuple):
    """The rows of the report, the first update that differs, and what could not be compared."""

    rows: list[Comparison]
    first_update: str | None
    notes: list[str]
    losses: list[tuple[float, float]]  # TensorFlow's and the module's


class _Place(NamedTuple):
    """Where some of a variable's samples lie in a parameter."""

    parameter: str
    samples: Array
    elements: Array


class _Stray(NamedTuple):
    """An update that differs, the sentence that says how, and whether many samples show it."""

    row: Comparison
    step: int
    text: str
    is_clear: bool


def replay(
    module: nn.Module,
    recorded: RecordedTraining,
    train_step: TrainStep,
    optimizers: Sequence[Optimizer],
    channels_first: bool,
    tolerance: float,
) -> Replay:
    """Take TensorFlow's steps on its batches, and put the module and the optimizers back."""
    places = _find_samples(module, recorded.variables)
    weight = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))

    def take_step(step: int) -> Array:
        batch = (to_tensor(x[step, ...], weight, channels_first) for x in recorded.batches.values())
        if (loss := train_step(*batch)) is None:
            raise ConfigError("train_step must return the loss from before its update.")
        return to_array(torch.as_tensor(loss)).reshape(())

    @cache
    def disturbed_loss(parameter: str | None, step: int) -> Array:
        with preserve_state(module):
            add_noise(module, [parameter] if parameter else [])
            return take_step(step)

    def matters(stray: _Stray) -> bool:
        """Adam makes whole steps of a gradient that is only rounding, as before a batch norm."""
        losses = (disturbed_loss(name, stray.step) for name in (None, stray.row.partner))
        return not difference(*losses).error <= _NO_EFFECT

    rows: list[Comparison] = []
    strays: list[_Stray] = []
    losses: list[tuple[float, float]] = []
    with preserve_state(module), _restoring(optimizers), full_precision(device_of(module)):
        module.train()
        before = _read_samples(module, places)
        for step, expected in enumerate(recorded.losses):
            actual = take_step(step)
            losses.append((float(expected), float(actual)))
            gap = difference(np.asarray(expected), actual)
            status: Any = "ok" if gap.error <= tolerance else "differs"
            rows.append(Comparison(f"step {step + 1}", "loss", None, *gap, status))
            after = _read_samples(module, places)
            strays += _strays(recorded.variables, places, before, after, step)
            before = after
        first = next(filter(matters, strays), None)
        # The loss may not show it yet, and cannot show the last step.
        if all(row.status == "ok" for row in rows):
            clear = next((stray for stray in strays if stray.is_clear and matters(stray)), None)
            rows += [clear.row] if clear else []
    differing = None
    if first:
        count = sum(stray.step == first.step for stray in strays)
        differing = f"{first.text} In that step, {count} of {len(places)} variables differ."
    lost = [name for name in recorded.variables if name not in places]
    notes = [
        f"No parameter has the values of {listed(lost)}, so only the loss checks those updates."
    ]
    return Replay(rows, differing, notes if lost else [], losses)


@contextmanager
def _restoring(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    states = [copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers]
    try:
        yield
    finally:
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(state)


def _find_samples(module: nn.Module, variables: Mapping[str, Array]) -> dict[str, _Place]:
    """Loading copies values exactly, so they show where each went, whatever the layout."""
    places: dict[str, _Place] = {}
    shares: dict[str, tuple[int, int]] = {}
    for parameter, tensor in module.named_parameters():
        unique, first, counts = np.unique(to_array(tensor), return_index=True, return_counts=True)
        for name, values in variables.items() if unique.size else ():
            at = np.searchsorted(unique, values[0]).clip(max=unique.size - 1)
            found = np.flatnonzero((unique[at] == values[0]) & (counts[at] == 1))
            share = (len(found), -unique.size)  # a large parameter holds some values by chance
            if (
                len(found)
                and 4 * len(found) >= values.shape[1]
                and share > shares.get(name, (0, 0))
            ):
                places[name], shares[name] = _Place(parameter, found, first[at[found]]), share
    return {name: places[name] for name in variables if name in places}


def _read_samples(module: nn.Module, places: Mapping[str, _Place]) -> dict[str, Array]:
    return {
        name: to_array(module.get_parameter(place.parameter).flatten()[place.elements.tolist()])
        for name, place in places.items()
    }


def _strays(
    variables: Mapping[str, Array],
    places: Mapping[str, _Place],
    before: Mapping[str, Array],
    after: Mapping[str, Array],
    step: int,
) -> Iterator[_Stray]:
    for name, place in places.items():
        old, new = variables[name][step : step + 2, place.samples]
        theirs, ours = np.abs(new - old).max(), np.abs(after[name] - before[name]).max()
        gaps = np.abs(after[name] - before[name] - (new - old))
        off = ~(gaps <= _UPDATE_TOLERANCE * theirs + _ROUNDING * np.abs(old).max())
        if off.any():
            gap = float(gaps.max())
            error = gap / float(max(theirs, ours))
            text = (
                f"The first update to differ is that of {name} ({place.parameter} in the module), "
                f"at step {step + 1}: TensorFlow moved it by up to {theirs:.3g}, and the module by "
                f"{ours:.3g}."
            )
            row = Comparison(name, "update", place.parameter, gap, error, "differs")
            yield _Stray(row, step, text, bool(off.mean() > _MANY))
