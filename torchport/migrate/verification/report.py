"""What `verify` found."""

import math
from dataclasses import dataclass
from typing import Literal

from torchport.migrate.verification.loss_curves import plot_losses
from torchport_compat.errors import ConfigError, printable
from torchport_compat.files import StrPath
from torchport_compat.printing import counted, listed, table


@dataclass(frozen=True)
class Comparison:
    """One of TensorFlow's tensors, compared with the module's.

    Attributes:
        name: TensorFlow's tensor.
        kind: Whether it is an intermediate tensor, an output, the loss of a step of training, or a
            variable's update that differs though the losses agree.
        partner: The module's layer or output, or None if it has nothing like it.
        max_difference: The largest absolute difference; infinite for a NaN or another shape.
        error: The number that is compared with the tolerance. See `verify`.
        status: "skipped" marks a tensor that the recorder chose and the module need not compute:
            what follows from it agrees, or the module has nothing of its kind. It also marks a
            layer that is off only by rounding, where something later is far off.

    Example:
        >>> (row,) = torchport.verify(nn.ReLU(), {"x": [[-1.0]], "y": [[0.0]]}).comparisons
        >>> row.name, row.kind, row.status
        ('y', 'output', 'ok')
    """

    name: str
    kind: Literal["layer", "output", "loss", "update"]
    partner: str | None
    max_difference: float
    error: float
    status: Literal["ok", "differs", "skipped"]


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. It is true if the module passed, and prints as a table.

    Attributes:
        cause: The likely reason for the first divergence, where one can be told.
        notes: How the inputs were fed, and what was not compared.
        unused: Parameters that had no effect, so that the recording proves nothing of them.
        reference: What the module was compared with.
        losses: TensorFlow's loss and the module's, for each step of training that was replayed.
        comparisons: One for each tensor and each loss, in TensorFlow's order.
        tolerance: The largest error that was allowed.

    Example:
        >>> report = torchport.verify(nn.ReLU(), {"x": [[-1.0, 2.0]], "y": [[0.0, 3.0]]})
        >>> report.passed, report.max_difference
        (False, 1.0)
    """

    comparisons: tuple[Comparison, ...]
    tolerance: float
    cause: str | None = None
    notes: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    reference: str = "TensorFlow"
    losses: tuple[tuple[float, float], ...] = ()

    @property
    def first_divergence(self) -> Comparison | None:
        """The earliest tensor that is past the tolerance."""
        return next((row for row in self.comparisons if row.status == "differs"), None)

    @property
    def passed(self) -> bool:
        """Whether some output was compared, nothing differs, and every parameter had an effect."""
        has_output = any(row.kind == "output" for row in self.comparisons)
        return has_output and self.first_divergence is None and not self.unused

    @property
    def max_difference(self) -> float:
        """The largest absolute difference in any output."""
        gaps = [row.max_difference for row in self.comparisons if row.kind == "output"]
        return max(gaps, default=math.inf)

    def plot(self, path: StrPath) -> None:
        """Draw both loss curves into a `.png`, `.svg` or `.pdf` file. It needs matplotlib."""
        if not self.losses:
            raise ConfigError(
                "No training was replayed, so there are no losses to plot. Record with --train-op "
                "and --loss, and give train_step=."
            )
        expected, actual = zip(*self.losses, strict=True)
        plot_losses(path, expected, actual, self.tolerance)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        rows = [("", "TensorFlow", "module", "difference", "error", "")]
        for row in self.comparisons:
            numbers = [
                f"{number:.1e}" if math.isfinite(number) and row.status != "skipped" else "-"
                for number in (row.max_difference, row.error)
            ]
            rows.append(
                (row.kind, row.name, row.partner or "-", numbers[0], numbers[1], row.status)
            )
        lines = [table(rows, right=(3, 4)), "", *self.notes]
        if first := self.first_divergence:
            where = f" ({first.partner} in the module)" if first.partner else ""
            lines.append(f"FAILED at tolerance {self.tolerance:g}.")
            lines.append(f"First to differ: {first.name}{where}.")
            lines += [f"Likely cause: {self.cause}"] if self.cause else []
        elif self.unused:
            lines.append(
                f"NOT PROVED: nothing differs, but {listed(self.unused, 8)} had no effect on these "
                "inputs. Record a batch that exercises them, or name them in allow_unused= "
                "(--allow-unused)."
            )
        else:
            steps = sum(row.kind == "loss" for row in self.comparisons)
            trained = f", also over {counted(steps, 'step')} of training" if steps else ""
            lines.append(
                f"Passed: the module matches {self.reference} within {self.tolerance:g}{trained}."
            )
        return printable("\n".join(lines), keep_lines=True)
