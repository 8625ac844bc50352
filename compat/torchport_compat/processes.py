"""Telling whether the process that left a file behind is still running."""

import os
import zlib
from contextlib import suppress
from pathlib import Path


def process_tag() -> str:
    """A short name for this process, fit for a file's name."""
    return f"{_machine()}-{os.getpid()}"


def has_ended(tag: str) -> bool:
    """Whether the tagged process is known to be gone. Of another machine's, nothing is known."""
    machine, _, pid = tag.partition("-")
    if machine != _machine() or not pid.isdecimal() or os.name != "posix":
        return False
    try:
        os.kill(int(pid), 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def _machine() -> str:
    """Containers may share a host name, and still not see each other's processes."""
    import platform

    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
        namespace += Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{zlib.crc32((platform.node() + namespace).encode()):08x}"
