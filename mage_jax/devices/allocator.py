"""Has the C library keep freed memory, for programs that run on a CPU.

XLA allocates gigabytes of scratch space for each call. By default glibc takes them from the kernel
and gives them back every time, and those page faults are a sixth of an update.
"""

import ctypes
import platform

from mage_jax.devices import machine

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From malloc.h.
# What gives any other process the same setting from its start.
ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "1000000000000",
}


def keep_freed_memory() -> None:
    """Call it before any thread starts, and only in a process that is ours."""
    if platform.libc_ver()[0] != "glibc" or machine.has_tpu() or machine.has_gpu():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_ARENA_MAX, 1)  # A thread's own arena cannot hold large blocks.
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)
