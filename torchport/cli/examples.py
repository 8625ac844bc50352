"""Example inputs from the command line: `--input-shape`, or the arrays of an .npz file."""

import zipfile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path

if TYPE_CHECKING:
    from torch import Tensor


class Shape(NamedTuple):
    """What `[NAME=]N,C,H,W[:DTYPE]` says."""

    name: str
    sizes: list[int]
    dtype: str


def parse_shape(text: str) -> Shape:
    """Read the value of `--input-shape`. This needs no torch."""
    name, _, rest = text.rpartition("=")
    sizes, _, dtype = rest.partition(":")
    parts = sizes.strip("[]() ").replace("x", ",").split(",")
    if not all(part.strip().isdecimal() and int(part) for part in parts):
        raise ConfigError(
            f"--input-shape takes sizes such as 1,3,28,28 or 1,16:int64, batch first, not {text!r}."
        )
    return Shape(name, [int(part) for part in parts], dtype or "float32")


def make_example(shape: Shape) -> "Tensor":
    """Floats between 0 and 1, the same each time; or zeros, which are valid indices and masks."""
    import torch

    dtype = getattr(torch, shape.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise ConfigError(f"--input-shape: {shape.dtype!r} is not a type such as float32 or int64.")
    if not dtype.is_floating_point:
        return torch.zeros(shape.sizes, dtype=dtype)
    return torch.rand(shape.sizes, dtype=dtype, generator=torch.Generator().manual_seed(0))


def read_examples(path: StrPath) -> dict[str, Any]:
    """The arrays of an .npz file, by name."""
    try:
        with (
            as_path(path).open("rb") as stream,
            np.lib.npyio.NpzFile(stream, allow_pickle=False) as file,
        ):
            return {name: file[name] for name in file.files}
    except (zipfile.BadZipFile, ValueError) as error:
        raise ConfigError(
            f"{path} is not an .npz file of numbers ({error}). Write it with numpy.savez."
        ) from error
