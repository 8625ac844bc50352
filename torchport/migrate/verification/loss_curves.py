"""TensorFlow's loss curve and the port's, in one picture."""

from collections.abc import Sequence

import numpy as np

from torchport_compat.figures import figure_file
from torchport_compat.files import StrPath

_FLOOR = 1e-8  # below float32's resolution. A logarithmic axis has no place for equal losses


def plot_losses(
    path: StrPath,
    expected: Sequence[float],
    actual: Sequence[float],
    tolerance: float,
    *,
    first_step: int = 1,
    overwrite: bool = True,
) -> None:
    """Draw both curves and, since good ones hide each other, their relative difference below."""
    theirs, ours = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    steps = first_step + np.arange(len(theirs))
    with np.errstate(all="ignore"):
        differences = np.where(ours == theirs, 0, np.abs(ours / theirs - 1))
    marker = "." if len(steps) <= 30 else ""
    with figure_file(path, (8, 4.2), overwrite=overwrite) as figure:
        losses, gaps = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        losses.plot(steps, theirs, color="#ffb266", linewidth=4, marker=marker, label="TensorFlow")
        losses.plot(steps, ours, color="#1f3b73", linewidth=1.2, marker=marker, label="PyTorch")
        losses.set(ylabel="loss")
        losses.legend()
        gaps.plot(steps, np.maximum(differences, _FLOOR), color="#1f3b73", lw=1, marker=marker)
        gaps.axhline(max(tolerance, _FLOOR), color="gray", linestyle="--", label=f"{tolerance:.0e}")
        gaps.set(xlabel="step", ylabel="relative difference", yscale="log")
        gaps.locator_params("x", integer=True)
        gaps.legend(loc="upper left")
        for axes in (losses, gaps):
            axes.grid(alpha=0.3)
