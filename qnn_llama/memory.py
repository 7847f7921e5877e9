"""Hands freed memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """glibc keeps what was freed. Small blocks that live on then split its holes, and large ones never fit again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
