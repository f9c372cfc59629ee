"""Serves one meta-episode at a time in this process, for the terminal and for notebooks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mage_jax.rollout.contestants import AGENT, Contestant
from mage_jax.rollout.endpoints import Endpoints
from mage_jax.rollout.players import Playing
from mage_jax.rollout.records import ChatRequest
from mage_jax.session.checks import check_scripts
from mage_jax.session.opening import Session

T = TypeVar("T")


class LocalRunner:
    """The agent after `step`, and any `opponents`, behind a sampler that decodes as `eval` does."""

    def __init__(
        self, session: Session, step: int | None = None, opponents: Sequence[Contestant] = ()
    ) -> None:
        check_scripts(session.game, opponents)
        trained, _ = session.read_trained(step)
        self._policies = session.policies.load([AGENT, *opponents], trained)
        self._sampler = session.make_sampler()
        self._options = session.eval_options
        self._endpoints = Endpoints(session.settings.api)

    def finish(self, playing: Playing[T], before_response: Callable[[], None] = lambda: None) -> T:
        """Answers each request of `playing`, and returns its result."""
        scheduler = self._sampler.serving(self._policies, self._options)
        response: Any = None
        while True:
            try:
                request = playing.send(response)
            except StopIteration as stop:
                return stop.value
            before_response()
            if isinstance(request, ChatRequest):
                response = self._endpoints.call(request)
            else:
                (response,) = scheduler.complete([request])
