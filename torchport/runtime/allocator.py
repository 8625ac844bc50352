"""Keeping one step's freed memory for the next, where the C library is glibc."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 32 * 2**20  # the most that glibc allows
_KEPT_BYTES = 2**30

_SMALL_BLOCK = 120 * 2**10  # glibc may map anything from 128 KiB up outside its heap
_FIRST_STEPS = _CHECK_EVERY = 32  # a check costs a hundredth of a small model's step
_TOLERATED_BYTES = 2**21
_MOST_RESERVED_BYTES = 2**29


def keep_freed_memory() -> None:
    """Stop glibc from returning activations to the system, only to fault them in a step later.

    This lasts for the rest of the process: glibc cannot go back to choosing its own thresholds.
    """
    if _has_glibc():
        _libc().mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        _libc().mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


class HeapReserve:
    """What `keep_freed_memory` gains, for the length of one `fit`, with no setting changed.

    glibc returns only the top of its heap to the system, and looks for free space in the heap
    before it maps a large block. So one small block, held above a stretch of free space, has
    each step reuse the pages of the last. Pages that no step touches take no memory.
    """

    def __init__(self) -> None:
        self._faults: int | None = None
        self._size = self._steps = self._checked_step = 0
        self._top_block: int | None = None

    def grow_if_needed(self) -> None:
        """Call after each step. It reserves more if the steps have had to fault in many pages."""
        self._steps += 1
        if self._steps > _FIRST_STEPS and self._steps % _CHECK_EVERY:
            return
        if self._size >= _MOST_RESERVED_BYTES or not _has_glibc():
            return
        steps, self._checked_step = self._steps - self._checked_step, self._steps
        before, self._faults = self._faults, _faulted_bytes()
        if before is not None and (faulted := (self._faults - before) // steps) > _TOLERATED_BYTES:
            self._reserve(min(2 * (self._size + faulted), _MOST_RESERVED_BYTES))
            self._faults = _faulted_bytes()

    def release(self) -> None:
        """Return the free space to the system."""
        if self._top_block is not None:
            _libc().free(self._top_block)
            _libc().malloc_trim(0)
        self._faults, self._size, self._top_block = None, 0, None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy must not free the block too

    def _reserve(self, size: int) -> None:
        libc = _libc()
        blocks = [libc.malloc(_SMALL_BLOCK) for _ in range(size // _SMALL_BLOCK)]
        blocks = sorted(filter(None, [*blocks, self._top_block]))
        self._size, self._top_block = size, blocks.pop() if blocks else None
        for block in blocks:
            libc.free(block)


@cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    libc.malloc_trim.argtypes = [ctypes.c_size_t]
    return libc


def _faulted_bytes() -> int:
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()
