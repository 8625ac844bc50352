"""`NpzData`: a data module for `torchport fit` that needs no code."""

import zipfile

from lightning.pytorch import LightningDataModule
from numpy.lib.npyio import NpzFile

from torchport.data.arrays import ArrayInput, array_input_fn
from torchport_compat.errors import ConfigError
from torchport_compat.paths import as_path


class NpzData(LightningDataModule):
    """Training batches from the arrays of an `.npz` file.

    Args:
        path: The file.
        features: An array's name. A list of names gives a dictionary of them.
        labels: An array's name. With None, a batch is the features alone.
        batch_size: Examples per batch and process.
        shuffle: Whether each epoch has a new order.
        inputs: In place of `features` and `labels`, the names of a tuple of any length.

    Example:
        >>> import numpy as np
        >>> np.savez("data.npz", x=np.zeros((5, 3)), y=np.zeros(5))
        >>> [len(x) for x, y in NpzData("data.npz", batch_size=2).train_dataloader()]
        [2, 2, 1]
    """

    def __init__(
        self,
        path: str,
        features: str | list[str] = "x",
        labels: str | None = "y",
        batch_size: int = 128,
        shuffle: bool = True,
        inputs: list[str] | None = None,
    ) -> None:
        super().__init__()
        features, labels = (inputs, None) if inputs else (features, labels)
        try:
            with as_path(path).open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
                x = (
                    arrays[features]
                    if isinstance(features, str)
                    else {n: arrays[n] for n in features}
                )
                y = None if labels is None else arrays[labels]
        except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
            names = [*([features] if isinstance(features, str) else features), labels]
            wanted = ", ".join(repr(name) for name in names if name is not None)
            raise ConfigError(
                f"Cannot take {wanted} from {path}: {error}. It must be an .npz file of numeric "
                "arrays under those names, as numpy.savez writes."
            ) from error
        self._batches = array_input_fn(x, y, batch_size, shuffle=shuffle)
        if inputs:
            self._batches.data = tuple(self._batches.data[name] for name in inputs)

    def train_dataloader(self) -> ArrayInput:
        return self._batches
