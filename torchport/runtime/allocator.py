"""Keeping one step's freed memory for the next, where the C library is glibc."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 32 * 2**20  # the most that glibc allows
_KEPT_BYTES = 2**30


def keep_freed_memory() -> None:
    """Stop glibc from returning activations to the system, only to fault them in a step later.

    This lasts for the rest of the process: glibc cannot go back to choosing its own thresholds.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
