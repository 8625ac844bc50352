"""Writing a matplotlib figure to a file. matplotlib is optional, so it is imported late."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath, atomic_path
from torchport_compat.paths import as_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def image_format(path: StrPath) -> str:
    """The format that `path`'s suffix names. Call it before long work, so that it fails early."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ConfigError("Plotting needs matplotlib: pip install 'torchport[plot]'.") from error
    suffix = as_path(path).suffix.removeprefix(".").lower()
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise ConfigError(f"{path} does not end in an image format. Use .png, .svg or .pdf.")
    return suffix


@contextmanager
def figure_file(
    path: StrPath, inches: tuple[float, float], *, overwrite: bool = True
) -> Iterator["Figure"]:
    """Yield an empty figure, and write it to `path` afterwards."""
    suffix = image_format(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=inches, layout="constrained")
    yield figure
    with atomic_path(path, overwrite=overwrite) as partial:
        figure.savefig(partial, format=suffix)
