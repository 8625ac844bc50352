"""The range of labels. torch would skip a class index of -100, and cut 0.5 down to 0."""

from typing import Any

import torch
from torch import Tensor

from torchport_compat.errors import ConfigError


def check_label_range(user: str, labels: Any, highest: int, *, whole: bool = False) -> None:
    """Refuse labels outside 0 to `highest`, in the name of `user`. This waits for the device."""
    if not isinstance(labels, Tensor) or not labels.numel():
        return  # the loss reports it
    if labels.dtype == torch.int64:  # the usual case, and quick enough for every step
        low, high = labels.aminmax()
        if low.item() >= 0 and high.item() <= highest:
            return
    values = labels.float()
    wrong = (values < 0) | (values > highest) | (whole & (values != values.round()))
    if wrong.any():
        raise ConfigError(
            f"{user} needs {'class indices' if whole else 'labels'} from 0 to {highest}, but one "
            f"is {values[wrong][0].item():g}. Check what input_fn yields."
        )
