"""Float32 arithmetic that is float32 on every device.

Unless told otherwise, cuDNN rounds the operands of convolutions and RNNs to TF32, and a TPU rounds
those of all products to bfloat16. Either moves a run off TensorFlow's curve.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn the rounding off for the block, unless the user has asked for it.

    Asking is `torch.set_float32_matmul_precision("high")`, or any other way to allow TF32 products.
    """
    backends = torch.backends
    chosen = [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn)]
    with ExitStack() as undo:
        if "tf32" not in chosen:
            if _has_cudnns_default():
                _allow_cudnn_tf32(False)
                undo.callback(_allow_cudnn_tf32, True)
            if device.type == "xla" and _replace_xla_precision("default", "highest"):
                undo.callback(_replace_xla_precision, "highest", "default")
        yield


def _has_cudnns_default() -> bool:
    cudnn = torch.backends.cudnn
    return all(each.fp32_precision == "tf32" for each in (cudnn.conv, cudnn.rnn))  # type: ignore[attr-defined]


def _allow_cudnn_tf32(allowed: bool) -> None:
    # After the newer `fp32_precision` is set, reading this flag raises, and torch itself reads it.
    with warnings.catch_warnings(action="ignore"):
        torch.backends.cudnn.allow_tf32 = allowed


def _replace_xla_precision(old: str, new: str) -> bool:
    from torch_xla import backends

    if backends.get_mat_mul_precision() != old:
        return False
    logger = logging.getLogger(backends.__name__)  # which warns at every change
    was_disabled, logger.disabled = logger.disabled, True
    backends.set_mat_mul_precision(new)
    logger.disabled = was_disabled
    return True
