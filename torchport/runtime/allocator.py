"""Keeping one step's freed memory for the next, where the C library is glibc."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises its thresholds by itself as large blocks are freed, and stops at these.
_MOST_MMAP, _MOST_TRIM = 32 * 2**20, 64 * 2**20
_KEPT_BYTES = 2**30


@contextmanager
def memory_kept() -> Iterator[None]:
    """Stop glibc from returning activations to the system, only to fault them in a step later."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MOST_MMAP)
    libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_TRIM)
