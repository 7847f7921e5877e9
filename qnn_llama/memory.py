"""How much memory the host has, and handing freed memory back to it."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory() -> int:
    """In a container, its limit if that is lower."""
    sizes = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # without a limit, the file says "max"
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def release_freed_memory() -> None:
    """glibc keeps what was freed. Small blocks that live on then split its holes, and large ones never fit again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
