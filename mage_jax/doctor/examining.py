"""Runs every check on all hosts together, and gathers their verdicts."""

import logging
import os
import platform
from collections.abc import Callable
from importlib import metadata

from ml_collections import ConfigDict

from mage_jax.devices import hosts
from mage_jax.devices.startup import start_up
from mage_jax.doctor import machine
from mage_jax.doctor.findings import Check, Findings, Unhealthy
from mage_jax.errors import UserError
from mage_jax.workdir.layout import Workdir

_PACKAGES = ("mage-jax", "jax", "jaxlib", "flax", "orbax-checkpoint")


def examine(config: ConfigDict, location: str | os.PathLike) -> Findings:
    """Checks this machine or pod at the shapes of `config`, with random weights and no game.

    Args:
      location: A work directory. Any run in it is left as it is.
    """
    start_up()
    workdir, measured = Workdir(location), dict[str, float]()
    checks = {
        "devices": lambda: machine.check_devices(measured),
        "collective": lambda: machine.check_collective(measured),
        "checkpoint": lambda: machine.check_checkpoint(workdir),
    }
    results = [_on_all_hosts(name, check) for name, check in checks.items()]
    system = {
        "packages": ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES),
        "python": f"{platform.python_version()} on {platform.platform()}",
    }
    return Findings(system, results, hosts.all_gather(measured)[0])


def _on_all_hosts(name: str, check: Callable[[], str]) -> Check:
    """The first failure among the hosts, or else the first host's success."""
    logging.getLogger(__name__).info("Checking: %s", name)
    try:
        result = Check(name, True, check())
    except UserError:
        raise
    except Unhealthy as finding:
        result = Check(name, False, str(finding))
    except Exception as error:  # A broken driver or kernel may raise anything.
        result = Check(name, False, f"{type(error).__name__}: {error}".partition("\n")[0])
    results = hosts.all_gather(result)
    for host, each in enumerate(results):
        if not each.ok:
            return Check(name, False, f"Host {host}: {each.detail}") if len(results) > 1 else each
    return results[0]
