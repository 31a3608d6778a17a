"""Has the C library keep freed memory for the next step.

By default glibc hands each large tensor back to the system, and a training step or a merge on a
CPU then spends about a sixth of its time on page faults.
"""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_KEPT_BLOCK = 32 << 20  # the most that glibc allows
_NEVER = 2**31 - 1


def keep_freed_memory() -> None:
    """For the whole process, which from then on stays near its peak size."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        mallopt(_TRIM_THRESHOLD, _NEVER)
