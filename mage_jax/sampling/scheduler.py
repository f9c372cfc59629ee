"""Schedules requests onto the device in rounds, the same way whatever the clock says."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from mage_jax import seeds
from mage_jax.forest import bucket
from mage_jax.models import weights
from mage_jax.models.decoder import Variables
from mage_jax.sampling import programs
from mage_jax.sampling.batches import Span, decode_batch, padded, prefill_batches
from mage_jax.sampling.drawing import SamplingOptions
from mage_jax.sampling.pages import Allocation, PageTable
from mage_jax.tokens.requests import Request, Response, Tokens, allowed_tokens

_NO_PAGES = Allocation([], 0)


@dataclasses.dataclass
class Usage:
    """What a scheduler has done so far.

    Attributes:
      prefilled: Prompt tokens computed, as opposed to found in the cache.
      offered_slots: Decode slots, counted over the steps at which requests were waiting.
      used_slots: Those of them that gave a token.
    """

    prefilled: int = 0
    decoded: int = 0
    offered_slots: int = 0
    used_slots: int = 0


@dataclasses.dataclass
class Device:
    """What outlasts any one set of weights. Each program takes the cache and gives it back."""

    spec: programs.SamplerSpec
    writable: jax.Array
    cache: jax.Array


@dataclasses.dataclass
class _Job:
    key: int
    request: Request
    tokens: Tokens = ()
    logprobs: tuple[float, ...] = ()
    allocation: Allocation = _NO_PAGES

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        self.tokens += tuple(tokens)
        self.logprobs += tuple(logprobs)
        # A token that is the only way on needs no model.
        while len(forced := allowed_tokens(self.request.choices, self.tokens)) == 1:
            self.tokens += forced
            self.logprobs += (0.0,)

    def uniform(self, ahead: int = 0) -> float:
        return seeds.uniform(self.request.seed, len(self.tokens) + ahead)


class Scheduler:
    """Serves requests for any number of policies of one architecture.

    Free text holds a row and its pages until it ends. A choice among actions goes back in the queue
    after each token, so that all requests that have made the same choices share the next pass.
    """

    def __init__(
        self, device: Device, policies: Mapping[str, Variables], options: SamplingOptions
    ) -> None:
        self.usage = Usage()
        self._device = device
        self._spec = device.spec
        self._shapes = device.spec.shapes
        self._policies = policies
        self._unstacked: dict[str, Variables] = {}
        self._options = options
        self._table = PageTable(self._shapes.pages, self._shapes.page_size)
        self._waiting: collections.deque[_Job] = collections.deque()
        self._decoding: list[_Job] = []
        self._finished: dict[int, Response] = {}

    def round(self, requests: Mapping[int, Request]) -> dict[int, Response]:
        """Admits what fits, decodes for a while, and returns the responses that have ended."""
        jobs = [_Job(key, request) for key, request in requests.items()]
        for job in jobs:
            job.extend((), ())
        self._waiting += (job for job in jobs if not self._finish(job))
        while admitted := self._admit():
            for policy, batch in _by_policy(admitted):
                self._start(self._policies[policy], batch)
            going = [job for job in admitted if not self._finish(job)]
            self._decoding += (job for job in going if not job.request.choices)
            for job in reversed(going):
                if job.request.choices:
                    self._table.release(job.allocation)
                    self._waiting.appendleft(job)
        for policy, batch in _by_policy(self._decoding):
            self._decode(self._for_decoding(policy), batch)
        self._decoding = [job for job in self._decoding if not self._finish(job)]
        finished, self._finished = self._finished, {}
        return finished

    def complete(self, requests: Sequence[Request]) -> list[Response]:
        """Runs rounds until all of `requests` have their responses."""
        responses = self.round(dict(enumerate(requests)))
        while len(responses) < len(requests):
            responses |= self.round({})
        return [responses[key] for key in range(len(requests))]

    def _admit(self) -> list[_Job]:
        """Takes jobs in order, each with all the pages that it can come to need."""
        admitted, free_rows = [], self._shapes.rows - len(self._decoding)
        while self._waiting:
            job = self._waiting[0]
            request = job.request
            spare = 0 if request.choices else request.limit - 1  # The last token is never read.
            if spare and not free_rows:
                break
            allocation = self._table.allocate(request.policy, request.prompt + job.tokens, spare)
            if allocation is None:
                break
            job.allocation = allocation
            free_rows -= bool(spare)
            admitted.append(self._waiting.popleft())
        return admitted

    def _for_decoding(self, policy: str) -> Variables:
        if self._shapes.unstacked and policy not in self._unstacked:
            self._unstacked[policy] = weights.unstack(self._spec.decoder, self._policies[policy])
        return self._unstacked.get(policy, self._policies[policy])

    def _start(self, variables: Variables, jobs: Sequence[_Job]) -> None:
        """Prefills the jobs and gives each its next token."""
        hidden = self._prefill(variables, jobs)
        choosing = np.array([bool(job.request.choices) for job in jobs])
        for kind, draw in ((choosing, self._choose), (~choosing, self._write)):
            indices = np.flatnonzero(kind)
            for first in range(0, len(indices), self._shapes.rows):
                batch = indices[first : first + self._shapes.rows]
                count = self._shapes.row_bucket(len(batch))
                uniforms = np.resize([jobs[i].uniform() for i in batch], count).astype(np.float32)
                draw(variables, [jobs[i] for i in batch], hidden[np.resize(batch, count)], uniforms)

    def _prefill(self, variables: Variables, jobs: Sequence[_Job]) -> np.ndarray:
        """The hidden state [N, D] at each job's last token."""
        outputs, last_pages = self._table.outputs, []
        spans: dict[int, Span] = {}  # By their last page.
        for job in jobs:
            tokens = job.request.prompt + job.tokens
            last_pages.append(page := job.allocation.pages[self._shapes.pages_for(len(tokens)) - 1])
            if page not in outputs and page not in spans:
                start = min(self._table.fill(job.allocation, len(tokens)), len(tokens) - 1)
                spans[page] = Span(tokens, start, job.allocation.pages)
                self.usage.prefilled += len(tokens) - start

        calls = []
        for rows, finals in prefill_batches(list(spans.values()), self._shapes):
            hidden, self._device.cache = programs.prefill(
                self._spec, variables, self._device.cache, rows
            )
            calls.append((hidden, finals))
        ends = (np.asarray(each).reshape(-1, each.shape[-1])[finals] for each, finals in calls)
        outputs.update(zip(spans, itertools.chain.from_iterable(ends), strict=True))
        return np.array([outputs[page] for page in last_pages])

    def _choose(
        self, variables: Variables, jobs: Sequence[_Job], hidden: np.ndarray, uniforms: np.ndarray
    ) -> None:
        allowed = [allowed_tokens(job.request.choices, job.tokens) for job in jobs]
        options = padded(allowed, (len(hidden), bucket(max(map(len, allowed)), 2)), -1)
        drawn = programs.draw_choice(
            self._spec, variables, hidden, options, uniforms, self._options
        )
        indices, logprobs = (np.asarray(part).tolist() for part in drawn)
        for job, tokens, index, scores in zip(jobs, allowed, indices, logprobs, strict=False):
            if job.request.dictated:
                index = tokens.index(job.request.dictated[len(job.tokens)])
            job.extend([tokens[index]], [scores[index]])

    def _write(
        self, variables: Variables, jobs: Sequence[_Job], hidden: np.ndarray, uniforms: np.ndarray
    ) -> None:
        writable = self._device.writable
        drawn = programs.draw_open(self._spec, variables, hidden, writable, uniforms, self._options)
        tokens, logprobs = (np.asarray(part).tolist() for part in drawn)
        for job, token, logprob in zip(jobs, tokens, logprobs, strict=False):
            job.extend([token], [logprob])

    def _decode(self, variables: Variables, jobs: Sequence[_Job]) -> None:
        shapes, spans = self._shapes, []
        budget = np.zeros(shapes.row_bucket(len(jobs)), np.int32)
        uniforms = np.zeros((shapes.round_tokens, len(budget)), np.float32)
        for index, job in enumerate(jobs):
            budget[index] = steps = min(shapes.round_tokens, job.request.limit - len(job.tokens))
            uniforms[:steps, index] = [job.uniform(ahead) for ahead in range(steps)]
            sequence = job.request.prompt + job.tokens
            pages = job.allocation.pages[: shapes.pages_for(len(sequence) - 1 + steps)]
            spans.append(Span(sequence, len(sequence) - 1, pages))

        queries = decode_batch(spans, shapes)
        shape = queries.tokens.shape
        rows = programs.Decoding(queries, budget.reshape(shape), uniforms.reshape(-1, *shape))  # type: ignore[arg-type]
        *drawn, self._device.cache = programs.decode(
            self._spec, variables, self._device.cache, rows, self._device.writable, self._options
        )
        tokens, logprobs = (np.asarray(part).reshape(uniforms.shape).T for part in drawn)
        counts = (tokens >= 0).sum(axis=1)
        for job, count, new, scores in zip(jobs, counts, tokens, logprobs, strict=False):
            job.extend(new[:count].tolist(), scores[:count].tolist())
        self.usage.decoded += int(counts.sum())
        if self._waiting:
            self.usage.offered_slots += int(counts.max()) * len(budget)
            self.usage.used_slots += int(counts.sum())

    def _finish(self, job: _Job) -> bool:
        """If the job's response is complete, files it and frees its pages."""
        request = job.request
        if request.choices:
            done = job.tokens in request.choices
        else:
            stopped = bool(job.tokens) and job.tokens[-1] in self._spec.stop_tokens
            done = stopped or len(job.tokens) == request.limit
        if done:
            self._table.release(job.allocation)
            self._finished[job.key] = Response(job.tokens, job.logprobs)
        return done


def _by_policy(jobs: Sequence[_Job]) -> Iterator[tuple[str, list[_Job]]]:
    """Sorting by pages puts each policy's jobs in depth-first order."""
    ordered = sorted(jobs, key=lambda job: (job.request.policy, job.allocation.pages))
    for policy, batch in itertools.groupby(ordered, key=lambda job: job.request.policy):
        yield policy, list(batch)
