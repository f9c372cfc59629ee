"""Serves requests with several copies of the model, each on its own devices with its own cache."""

import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from mage_jax.sampling.scheduler import Scheduler, Usage
from mage_jax.tokens.requests import Request, Response


class Replicas:
    """A `Scheduler`'s interface over one for each replica. They take each round side by side."""

    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self.schedulers = schedulers
        self._loads = [0] * len(schedulers)  # The requests that each has yet to answer.

    @property
    def usage(self) -> Usage:
        counts = (dataclasses.astuple(each.usage) for each in self.schedulers)
        return Usage(*map(sum, zip(*counts, strict=True)))

    def round(self, requests: Mapping[int, Request]) -> dict[int, Response]:
        """Deals out `requests`, and returns the responses that have ended on any replica."""
        with ThreadPoolExecutor(len(self.schedulers)) as threads:
            answers = list(threads.map(Scheduler.round, self.schedulers, self._deal(requests)))
        self._loads = [load - len(each) for load, each in zip(self._loads, answers, strict=True)]
        return {key: response for each in answers for key, response in each.items()}

    def complete(self, requests: Sequence[Request]) -> list[Response]:
        """Runs rounds until all of `requests` have their responses."""
        responses = self.round(dict(enumerate(requests)))
        while len(responses) < len(requests):
            responses |= self.round({})
        return [responses[key] for key in range(len(requests))]

    def begun(self) -> dict[int, Response]:
        """What has been drawn so far for each request that has no response yet."""
        return {key: begun for each in self.schedulers for key, begun in each.begun().items()}

    def _deal(self, requests: Mapping[int, Request]) -> list[dict[int, Request]]:
        """Gives no replica more than an even share.

        Within that, a request goes where most of its prompt is cached, or else with the request
        whose prompt sorts just before its own.
        """
        shares: list[dict[int, Request]] = [{} for _ in self.schedulers]
        most, last = -(-(sum(self._loads) + len(requests)) // len(shares)), -1
        for key in sorted(requests, key=lambda key: (requests[key].policy, requests[key].prompt)):
            *_, last = max(
                (self.schedulers[index].cached(requests[key]), index == last, -load, index)
                for index, load in enumerate(self._loads)
                if load < most
            )
            shares[last][key] = requests[key]
            self._loads[last] += 1
        return shares
