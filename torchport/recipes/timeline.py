"""A recipe's learning rate, sparsity and phases over time, as a table or a plot."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from torchport.recipes.schedule import Schedule
from torchport_compat.errors import printable
from torchport_compat.figures import figure_file
from torchport_compat.files import StrPath
from torchport_compat.printing import byte_size, listed, table
from torchport_compat.recipes.modifiers import (
    ConstantPruning,
    Distillation,
    MagnitudePruning,
    Rate,
    SecondOrderPruning,
    WeightDecay,
)
from torchport_compat.recipes.quantization import Quantization

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ROWS = 40
PLOT_POINTS = 2000

Curves = dict[str, list[float | None]]
Span = tuple[float, float]  # a first step, and the one after the last


def format_table(schedule: Schedule) -> str:
    """One row for each epoch, or for evenly spaced ones if there are many, and a legend."""
    per_epoch, last = schedule.steps_per_epoch, _last_step(schedule)
    epochs_per_row = max(1, math.ceil(last / per_epoch / MAX_ROWS))
    stride = per_epoch * epochs_per_row if last > 3 * per_epoch else max(1, per_epoch // 4)
    steps = [*range(0, last, stride), last]
    columns = {
        "epoch": [f"{step / per_epoch:g}" for step in steps],
        "step": [str(step) for step in steps],
    }
    for name, values in _settings(schedule, steps).items():
        columns[name] = ["-" if value is None else f"{value:.4g}" for value in values]
    sparsities, legend = _sparsities(schedule, steps)
    for name, values in sparsities.items():
        columns[name] = ["-" if value is None else f"{value:.1%}" for value in values]
    for name, spans in _phases(schedule).items():
        columns[name] = ["yes" if _holds(spans, step) else "-" for step in steps]
        legend += [f"{name}: {_describe_span(*span)}" for span in spans]
    rows = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    for pruner in schedule.recipe.of_type(ConstantPruning):
        until = "" if pruner.end_epoch is None else f" to {pruner.end_epoch:g}"
        names = printable(listed((pattern.text for pattern in pruner.params), 3))
        legend.append(f"zeros held from epoch {pruner.start:g}{until}: {names}")
    legend += [f"pruned by {', '.join(methods)}"] if (methods := _methods(schedule)) else []
    legend += dict.fromkeys(map(_describe_memory, schedule.recipe.of_type(SecondOrderPruning)))
    return "\n".join([table(rows, right=range(len(columns))), "", *legend]).rstrip()


def describe_form(modifier: Quantization) -> str:
    return f"{modifier.where}: quantization in the {modifier.form} form ({modifier.form_reason})"


def plot(schedule: Schedule, path: StrPath, *, overwrite: bool = True) -> None:
    """Draw the rate, the sparsity and the phases, in the format that `path`'s suffix names."""
    with figure_file(path, (8, 6), overwrite=overwrite) as figure:
        _draw(schedule, figure)


def _draw(schedule: Schedule, figure: "Figure") -> None:
    last = _last_step(schedule)
    steps = [*range(0, last, max(1, last // PLOT_POINTS)), last]
    epochs = [step / schedule.steps_per_epoch for step in steps]
    rates = {name: c for name, c in _settings(schedule, steps).items() if "rate" in name}
    panels = {"learning rate": rates, "sparsity": _sparsities(schedule, steps)[0]}
    phases = _phases(schedule)
    heights = [3, 3, 0.4 * len(phases) + 0.2] if phases else [3, 3]
    rows = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for axes, (title, curves) in zip(rows, panels.items(), strict=False):
        for name, values in curves.items():
            gapped = [math.nan if value is None else value for value in values]
            axes.step(epochs, gapped, where="post", label=name)
        axes.set(xlabel="epoch", ylabel=title, ylim=(0, None))
        axes.label_outer()
        axes.grid(alpha=0.3)
        if len(curves) > 1:
            axes.legend()
    rows[1].set_title(", ".join(_methods(schedule)), fontsize="medium")
    for row, spans in enumerate(phases.values()):
        bounds = [[min(step, last) / schedule.steps_per_epoch for step in span] for span in spans]
        rows[-1].broken_barh([(a, b - a) for a, b in bounds], (row - 0.3, 0.6), color=f"C{row}")
    if phases:
        rows[-1].set(xlabel="epoch", ylim=(len(phases) - 0.5, -0.5))
        rows[-1].set_yticks(range(len(phases)), list(phases))


def _last_step(schedule: Schedule) -> int:
    if schedule.last_step is not None:
        return schedule.last_step
    per_epoch, ends = schedule.steps_per_epoch, []
    for modifier in schedule.recipe.modifiers:
        begin, end = schedule.span(modifier)
        latest = max(getattr(modifier, "milestones", ()), default=0) * per_epoch
        ends.append(end if math.isfinite(end) else max(begin, latest) + per_epoch)
    ends += [begin + per_epoch for spans in _phases(schedule).values() for begin, _ in spans]
    return int(max(ends, default=per_epoch))


def _phases(schedule: Schedule) -> dict[str, list[Span]]:
    """The steps in which each thing holds that is either on or off."""
    phases: dict[str, list[Span]] = defaultdict(list)
    for teaching in schedule.recipe.of_type(Distillation):
        phases["distilled"].append(schedule.distillation_steps(teaching))
    for modifier in schedule.recipe.of_type(Quantization):
        names = ("quantized", "ranges fixed", "norms frozen")
        for name, begin in zip(names, schedule.quantization_steps(modifier), strict=True):
            if math.isfinite(begin):
                phases[name].append((begin, math.inf))
    return phases


def _methods(schedule: Schedule) -> list[str]:
    """The kinds of pruner that do more than rank by magnitude, which no curve tells apart."""
    methods = []
    for pruner in schedule.recipe.pruners:
        if not isinstance(pruner, ConstantPruning) and pruner.group.keep is not None:
            methods.append(f"{pruner.type} with {pruner.group.keep}:{pruner.group.inputs} masks")
        elif not isinstance(pruner, ConstantPruning | MagnitudePruning):
            methods.append(pruner.type)
    return list(dict.fromkeys(methods))


def _describe_memory(pruner: SecondOrderPruning) -> str:
    size = pruner.bytes_per_weight()
    return (
        f"{pruner.type}: an update takes {pruner.most_grads:,} gradients, and {size:,} bytes a "
        f"weight ({byte_size(size * 1e6)} a million)"
    )


def _holds(spans: Iterable[Span], step: int) -> bool:
    return any(begin <= step < end for begin, end in spans)


def _describe_span(begin: float, end: float) -> str:
    return f"from step {begin:.0f}" + (f" to {end - 1:.0f}" if math.isfinite(end) else "")


def _settings(schedule: Schedule, steps: Sequence[int]) -> Curves:
    curves: Curves = {}
    kinds: list[tuple[str, Sequence[Rate | WeightDecay]]] = [
        ("learning_rate", schedule.recipe.of_type(Rate)),
        ("weight_decay", schedule.recipe.of_type(WeightDecay)),
    ]
    for name, settings in kinds:
        groups = sorted({group for s in settings for group in s.param_groups or (0,)})
        for group in groups:
            title = name.replace("_", " ") + (f" [{group}]" if groups != [0] else "")
            curves[title] = [getattr(schedule, name)(step, group) for step in steps]
    return curves


def _sparsities(schedule: Schedule, steps: Sequence[int]) -> tuple[Curves, list[str]]:
    """One curve for all pruners that share it, and a line that names the parameters of each."""
    members: dict[tuple[float | None, ...], list[str]] = defaultdict(list)
    for pruner in schedule.recipe.pruners:
        if isinstance(pruner, ConstantPruning):
            continue
        end = math.inf if pruner.leave_enabled else schedule.span(pruner)[1]
        curve = tuple(None if step > end else schedule.sparsity(pruner, step) for step in steps)
        members[curve] += [pattern.text for pattern in pruner.params]
    titles = [f"sparsity {n + 1}" if len(members) > 1 else "sparsity" for n in range(len(members))]
    legend = [
        f"{t}: {printable(listed(names, 3))}"
        for t, names in zip(titles, members.values(), strict=True)
    ]
    return dict(zip(titles, map(list, members), strict=True)), legend
