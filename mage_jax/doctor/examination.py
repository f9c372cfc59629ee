"""Runs every check on all hosts together, and gathers their verdicts."""

import dataclasses
import logging
import os
import platform
from collections.abc import Callable
from importlib import metadata

import jax
from ml_collections import ConfigDict

from mage_jax.config.settings import LossSettings, Settings
from mage_jax.config.validation import freeze
from mage_jax.devices import hosts, kernels, memory
from mage_jax.devices.placement import Placement, place
from mage_jax.devices.startup import protect_chips, start_up
from mage_jax.doctor.checks import (
    Check,
    Findings,
    Trial,
    Unhealthy,
    check_checkpoint,
    check_collective,
    check_devices,
)
from mage_jax.errors import UserError
from mage_jax.session.sources import architecture_of
from mage_jax.workdir.layout import Workdir

_PACKAGES = ("mage-jax", "jax", "jaxlib", "flax", "orbax-checkpoint")


def examine(config: ConfigDict, location: str | os.PathLike) -> Findings:
    """Checks this machine or pod at the shapes of `config`, with random weights and no game.

    Args:
      location: A work directory. Any run in it is left as it is.
    """
    start_up()
    given, workdir = freeze(config), Workdir(location)
    settings, architecture = _for_trial(given), architecture_of(given.model)
    measured: dict[str, float] = {}
    chosen = place(settings, architecture, (), jax.devices(), jax.local_devices())
    protect_chips(chosen.sampler.decoder.mesh)
    checks = [
        _on_all_hosts("devices", lambda: check_devices(measured)),
        _on_all_hosts("collective", lambda: check_collective(measured)),
        _on_all_hosts("checkpoint", lambda: check_checkpoint(workdir)),
        on_kernels := _on_all_hosts("kernels", lambda: _check_kernels(chosen)),
    ]
    placement = chosen if on_kernels.ok else kernels.with_sound_kernels(chosen, training=True)
    if memory.device_limit():
        checks.append(_on_all_hosts("memory", lambda: _check_memory(settings, placement)))
    trial = Trial(settings, placement, measured)
    checks.append(_on_all_hosts("update", trial.check_update))
    checks.append(_on_all_hosts("agreement", trial.check_agreement))
    return Findings(_describe(given, placement), checks, hosts.all_gather(measured)[0])


def _for_trial(settings: Settings) -> Settings:
    """Random weights, and PPO against the sampler's log-probabilities. Not every loss falls."""
    model = dataclasses.replace(settings.model, source="tiny")
    loss = LossSettings(kl_weight=settings.loss.kl_weight)
    return dataclasses.replace(settings, model=model, loss=loss)


def _check_kernels(placement: Placement) -> str:
    sampler = placement.sampler
    errors = kernels.compare_learner(placement), kernels.compare_prefill(sampler)
    worst = max(*errors, kernels.compare_decode(sampler))
    return f"the learner, prefill and decoding are within {worst:.2g} of plain attention"


def _check_memory(settings: Settings, placement: Placement) -> str:
    try:
        memory.check_fit(settings, placement)
    except UserError as error:
        raise Unhealthy(" ".join(str(error).split())) from error
    return "the config's programs fit"


def _describe(settings: Settings, placement: Placement) -> dict[str, str]:
    decoder, sampler = placement.learner.decoder, placement.sampler
    return {
        "packages": ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES),
        "python": f"{platform.python_version()} on {platform.platform()}",
        "model": f"{settings.model.source}, LoRA rank {decoder.lora_rank}, {decoder.dtype}",
        "learner": f"mesh {dict(decoder.mesh.shape)}, rows of {placement.rows.tokens} tokens",
        "sampler": f"{len(sampler.replicas)} replica(s) a host, {sampler.shapes.full_rows} rows"
        f" each, {sampler.backend.name}",
    }


def _on_all_hosts(name: str, check: Callable[[], str]) -> Check:
    """The first failure among the hosts, or else the first host's success."""
    logging.getLogger(__name__).info("Checking: %s", name)
    try:
        result = Check(name, True, check())
    except (Unhealthy, kernels.KernelFault) as finding:
        result = Check(name, False, str(finding))
    except Exception as error:  # A broken driver or kernel may raise anything.
        result = Check(name, False, f"{type(error).__name__}: {error}".partition("\n")[0])
    results = hosts.all_gather(result)
    for host, each in enumerate(results):
        if not each.ok:
            return Check(name, False, f"Host {host}: {each.detail}") if len(results) > 1 else each
    return results[0]
