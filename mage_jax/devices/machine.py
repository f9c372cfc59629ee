"""What is found out about this machine, and set on it, before JAX starts."""

import ctypes
import os
import platform
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From malloc.h.


def has_tpu() -> bool:
    return any(Path("/dev").glob("accel*")) or any(Path("/dev").glob("vfio/[0-9]*"))


def has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists()


def gpus() -> list[str]:
    """Those that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    every = ",".join(str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*")))
    return list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")))


def keep_freed_memory() -> None:
    """Has the C library keep freed memory, for programs that run on a CPU.

    XLA allocates gigabytes of scratch space for each call. By default glibc takes them from the
    kernel and gives them back every time, and those page faults are a sixth of an update. Call this
    before any thread starts, and only in a process that is ours.
    """
    if platform.libc_ver()[0] != "glibc" or has_tpu() or has_gpu():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_ARENA_MAX, 1)  # A thread's own arena cannot hold large blocks.
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)
