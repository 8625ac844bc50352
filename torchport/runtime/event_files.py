"""TensorBoard's event files.

They are written here and now. `SummaryWriter` uses a thread, which does not survive a fork and
reports a full disk late or never.
"""

import os
import socket
import time
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor

from torchport.runtime.logic import Scalars
from torchport_compat.files import StrPath, atomic_path, writing
from torchport_compat.paths import as_path, is_local
from torchport_compat.records import frame

_MOST_RESENT_BYTES = 2**18

_serial_numbers = count()


class EventFiles:
    """Appends summaries to one file in a folder, and one in each subfolder that is named."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = as_path(folder)
        self._paths: dict[str, Path] = {}
        self._sent: dict[str, bytes] = {}

    def write(self, scalars: Scalars, step: int) -> None:
        """Write the values that are single numbers."""
        summaries: dict[str, Any] = {}
        for key, value in scalars.items():
            subfolder, tag = ("", key) if isinstance(key, str) else key
            is_number = isinstance(value, int | float | np.number)
            if is_number or (isinstance(value, Tensor) and value.numel() == 1):
                number = value.item() if isinstance(value, Tensor) else value
                summaries.setdefault(subfolder, Summary()).value.add(tag=tag, simple_value=number)
        for subfolder, summary in summaries.items():
            self._append(subfolder, summary, step)

    def write_image(self, tag: str, pixels: Any, step: int) -> None:
        """Write an image of shape [height, width, channels]."""
        from torch.utils.tensorboard.summary import image

        self._append("", image(tag, pixels, dataformats="HWC"), step)

    def _append(self, subfolder: str, summary: Any, step: int) -> None:
        now = time.time()
        events = [Event(wall_time=now, step=step, summary=summary)]
        if subfolder not in self._paths or len(self._sent[subfolder]) > _MOST_RESENT_BYTES:
            writer = f"{socket.gethostname()}.{os.getpid()}.{next(_serial_numbers):06d}"
            name = f"events.out.tfevents.{now:.0f}.{writer}"
            self._paths[subfolder], self._sent[subfolder] = self.folder / subfolder / name, b""
            events.insert(0, Event(wall_time=now, file_version="brain.Event:2"))
        path = self._paths[subfolder]
        data = b"".join(frame(event.SerializeToString()) for event in events)
        if is_local(path):
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(data)
        else:  # a store cannot append, so the file is sent again
            self._sent[subfolder] += data
            with atomic_path(path) as partial:
                partial.write_bytes(self._sent[subfolder])


class EventLogger(Logger):
    """The logger for Lightning's monitors, which puts their values beside a run's summaries."""

    name, version = "", 0

    def __init__(self, folder: StrPath | None) -> None:
        super().__init__()
        self._files = None if folder is None else EventFiles(folder)

    @rank_zero_only
    def log_metrics(self, metrics: Scalars, step: int | None = None) -> None:
        if self._files is not None:  # Lightning's steps lag by one, so the loss is left to ours
            self._files.write({tag: v for tag, v in metrics.items() if tag != "loss"}, step or 0)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        pass
