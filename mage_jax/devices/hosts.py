"""What several hosts must do together. With one host, each of these is trivial."""

import contextlib
import dataclasses
import ipaddress
import logging
import pickle
import re
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from mage_jax.errors import RunError, Stopped
from mage_jax.forest import bucket

T = TypeVar("T")
_PATIENCE_SECONDS = 60
_SHARED = "raised_on_all_hosts"  # An attribute of the errors that `failing_together` passes on.


@dataclasses.dataclass(frozen=True)
class _Failure:
    """What a host that has failed sends, in place of the value that the others wait for."""

    error: Exception


def join(coordinator: str, hosts: int, host_id: int) -> None:
    """Joins the hosts that meet at `coordinator`, which is host 0's `address:port`."""
    _initialize(
        coordinator_address=coordinator,
        num_processes=hosts,
        process_id=host_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=_bind_address(coordinator) if host_id == 0 else None,
    )


def _bind_address(coordinator: str) -> str | None:
    """Where host 0 listens: at `coordinator` if the others can reach it there, else everywhere."""
    if re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\]):\d+", coordinator):
        return coordinator
    name = coordinator.rpartition(":")[0].strip("[]")
    try:
        found = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):  # A Service's name may appear only once its hosts are up.
        found = []
    for family, *_, address in found:
        # Host 0's own name may resolve to 127.0.1.1 there, though to another address elsewhere.
        if not ipaddress.ip_address(address[0]).is_loopback and _is_own(family, address):
            return coordinator
    logging.getLogger(__name__).warning(
        "Listening on every interface, since %r is no network address of this host's.", name
    )
    return None


def _is_own(family: int, address: tuple) -> bool:
    """Whether this host has `address`, as it does not have a Service's or a NAT gateway's."""
    try:
        with socket.socket(family, socket.SOCK_STREAM) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def join_tpu_pod() -> None:
    """Finds the other workers of a Cloud TPU slice, by asking the cloud's metadata server."""
    _initialize()


def _initialize(**where: Any) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        heartbeat_timeout_seconds=_PATIENCE_SECONDS,
        shutdown_timeout_seconds=_PATIENCE_SECONDS,
        **where,
    )


def is_leader() -> bool:
    """Whether this host writes the files of which a run has only one."""
    return jax.process_index() == 0


def all_gather(value: T) -> list[T]:
    """Every host's `value`, in host order. It is also a barrier.

    If another host has meanwhile failed within `failing_together`, this raises its error.
    """
    values = _exchange(value)
    for each in values:
        if isinstance(each, _Failure):
            setattr(each.error, _SHARED, True)
            raise each.error
    return values


def _exchange(value: Any) -> list[Any]:
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(data.size)).max())
    padded = np.pad(data, (0, bucket(longest, 1024) - data.size))  # Unpickling ignores the tail.
    return [pickle.loads(each.tobytes()) for each in multihost_utils.process_allgather(padded)]


@contextlib.contextmanager
def failing_together(*kinds: type[Exception]) -> Iterator[None]:
    """If any host raises one of `kinds` in the block, all do, so none is left waiting.

    The block may call `all_gather`, but may run no program that spans hosts.
    """
    try:
        yield
    except kinds as error:
        if not is_shared(error):
            _exchange(_Failure(_portable(error)))
            setattr(error, _SHARED, True)
        raise
    all_gather(None)


def is_shared(error: BaseException) -> bool:
    """Whether every host is raising too, so that they can still act together."""
    return jax.process_count() == 1 or isinstance(error, Stopped) or hasattr(error, _SHARED)


def _portable(error: Exception) -> Exception:
    """`error` as other hosts can raise it. One from the user's code may not survive pickling."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RunError(f"Host {jax.process_index()} raised {error!r}.")


class StopRequest:
    """Notes SIGTERM, Ctrl-C or a hang-up, to be acted on where all hosts can stop.

    A second Ctrl-C is final.

    Attributes:
      signal: The number of the signal that came, or 0.
    """

    def __init__(self) -> None:
        self.signal = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
        if on_main_thread and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup.
            numbers.append(signal.SIGHUP)
        earlier = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: Any) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
