"""What this machine has, found out before JAX starts."""

from pathlib import Path


def has_tpu() -> bool:
    return any(Path("/dev").glob("accel*")) or any(Path("/dev").glob("vfio/[0-9]*"))


def has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists()
