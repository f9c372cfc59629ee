"""Schedules requests onto the device in rounds, the same way whatever the clock says."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mage_jax.errors import Diverged
from mage_jax.forest import bucket, coarse_bucket
from mage_jax.models import sharding
from mage_jax.models.decoder import Variables
from mage_jax.sampling import programs
from mage_jax.sampling.batches import Span, decode_batch, padded, prefill_batches
from mage_jax.sampling.cache import SamplerShapes
from mage_jax.sampling.jobs import Job, make_jobs
from mage_jax.sampling.pages import PageTable
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import Choice, Request, Response, SamplingOptions

_LIKELY_BRANCHES = 8  # The members of a group, which mostly part within a few tokens.
_MOST_PREFILLED_TOKENS = 2  # See `Scheduler._decodes`.


@dataclasses.dataclass
class Usage:
    """What a scheduler has done so far.

    Attributes:
      prefilled: Prompt tokens computed, as opposed to found in the cache.
      decoded: Tokens computed in decoding, where requests that share one count once.
      decode_steps: Passes through the model in decoding, each of which adds a token to every row.
      offered_slots: Decode slots, counted over the steps at which requests were waiting.
      used_slots: Those of them that gave a token.
    """

    prefilled: int = 0
    decoded: int = 0
    decode_steps: int = 0
    offered_slots: int = 0
    used_slots: int = 0


class Device:
    """What outlasts any one set of weights. Each program takes the cache and gives it back."""

    def __init__(self, spec: programs.SamplerSpec, writable: np.ndarray) -> None:
        self.spec = spec
        self.writable = jax.device_put(writable, sharding.replicated(spec.decoder.mesh))
        self.cache: Any = None
        self.hold(spec)

    def hold(self, spec: programs.SamplerSpec) -> None:
        """Makes the cache that of `spec`. The old one is freed first, as both may not fit."""
        layout = spec.cache_layout
        if self.cache is None or self.cache.shape != layout.shape:
            self.cache = None
            self.cache = jnp.zeros(layout.shape, layout.dtype, device=layout.sharding)


class Scheduler:
    """Serves requests for any number of policies of one architecture.

    Free text holds a row and its pages until its segment ends. A choice among actions goes back in
    the queue after each token, and so do the requests that part from a shared job.

    The cache grows for a sequence that is too long for it. Every scheduler starts at the first
    size again, so that what it computes never depends on earlier steps.
    """

    def __init__(
        self,
        device: Device,
        codec: Codec,
        policies: Mapping[str, Variables],
        options: SamplingOptions,
    ) -> None:
        self.usage = Usage()
        self._device = device
        self._codec = codec
        self._policies = policies
        self._for_decoding = device.spec.backend.for_decoding(device.spec.decoder, policies)
        self._options = options
        self._waiting: collections.deque[Job] = collections.deque()
        self._decoding: list[Job] = []
        self._finished: dict[int, Response] = {}
        self._take_shapes(device.spec.shapes)

    def round(self, requests: Mapping[int, Request]) -> dict[int, Response]:
        """Admits what fits, decodes for a while, and returns the responses that have ended."""
        jobs = make_jobs(requests, self._codec, self._spec.stop_tokens, self._options)
        self._waiting += self._unfinished(jobs)
        while admitted := self._admit():
            self._advance(admitted, self._start)
        decoding, self._decoding = self._decoding, []
        self._advance(decoding, self._decode)
        finished, self._finished = self._finished, {}
        return finished

    def complete(self, requests: Sequence[Request]) -> list[Response]:
        """Runs rounds until all of `requests` have their responses."""
        responses = self.round(dict(enumerate(requests)))
        while len(responses) < len(requests):
            responses |= self.round({})
        return [responses[key] for key in range(len(requests))]

    def begun(self) -> dict[int, Response]:
        """What has been drawn so far for each request that has no response yet."""
        jobs = [*self._waiting, *self._decoding]
        return {key: job.draft.response for job in jobs for key, _ in job.members}

    def cancel(self, keys: Collection[int]) -> None:
        """Gives up these requests, and frees the rows and pages that served only them."""
        for job in (*self._waiting, *self._decoding):
            job.members = [member for member in job.members if member[0] not in keys]
        for job in self._decoding:
            if not job.members:
                self._table.release(job.allocation)
        self._waiting = collections.deque(job for job in self._waiting if job.members)
        self._decoding = [job for job in self._decoding if job.members]

    def cached(self, request: Request) -> int:
        """How many pages of the request's prompt are in the cache."""
        return len(self._table.cached(request.policy, request.prompt))

    def _decodes(self, job: Job) -> bool:
        """Whether the job's segment goes on in the decode loop, rather than by a prefill a token.

        Free text does, unless its whole segment is too short to be worth compiling that loop for.
        With pages of several tokens even that decodes, as each prefill would repeat part of a page.
        """
        if job.room <= 0:
            return False
        segment_tokens = len(job.draft.written) + job.room
        return segment_tokens > _MOST_PREFILLED_TOKENS or self._shapes.page_size > 1

    def _take_shapes(self, shapes: SamplerShapes) -> None:
        """Starts on an empty cache. What was decoding is prefilled again, and draws as it would."""
        self._shapes, self._spec = shapes, dataclasses.replace(self._device.spec, shapes=shapes)
        self._device.hold(self._spec)
        self._table = PageTable(shapes.pages, shapes.page_size)
        self._waiting.extendleft(reversed(self._decoding))
        self._decoding = []

    def _admit(self) -> list[Job]:
        """Takes jobs in order, each with all the pages that its segment can come to need."""
        admitted: list[Job] = []
        free_rows = self._shapes.rows - len(self._decoding)
        while self._waiting:
            job = self._waiting[0]
            if (tokens := len(job.sequence) + job.room) > self._shapes.sequence_tokens:
                if admitted:
                    break
                self._take_shapes(self._shapes.holding(tokens))
                return self._admit()
            spare = job.room - 1 if self._decodes(job) else 0  # The last token is never read.
            if spare and free_rows <= 0:
                break
            allocation = self._table.allocate(job.policy, job.sequence, spare)
            if allocation is None:
                break
            job.allocation = allocation
            if spare:  # Rows are kept for its branches, which can then share its prompt's pages.
                free_rows -= min(len(job.members), _LIKELY_BRANCHES)
            admitted.append(self._waiting.popleft())
        return admitted

    def _advance(
        self, jobs: Sequence[Job], compute: Callable[[str, Sequence[Job]], list[list[Job]]]
    ) -> None:
        """Replaces each job by the branches that `compute` gives it.

        The first takes over the job's row and pages, if it goes on in the same free segment.
        """
        queued: list[Job] = []
        for policy, batch in _by_policy(jobs):
            for job, (first, *others) in zip(batch, compute(policy, batch), strict=True):
                same_segment = first.draft.response.ends == job.draft.response.ends
                decodes_on = same_segment and self._decodes(job)
                waiting = self._unfinished(others if decodes_on else [first, *others])
                # Neither they nor a chat's next turn need compute again what this job has written.
                if waiting or (self._decodes(job) and not decodes_on):
                    computed = job.sequence + first.draft.response.drawn[-1].tokens[:-1]
                    job.allocation = self._table.share(job.allocation, policy, computed)
                if decodes_on:
                    first.allocation = job.allocation
                    self._decoding.append(first)
                else:
                    self._table.release(job.allocation)
                queued += waiting
        self._waiting.extendleft(reversed(queued))

    def _unfinished(self, jobs: Sequence[Job]) -> list[Job]:
        """Files the responses that are complete, and returns the other jobs."""
        for job in jobs:
            if job.draft.segment is None:
                self._finished |= {key: job.draft.response for key, _ in job.members}
        return [job for job in jobs if job.draft.segment is not None]

    def _start(self, policy: str, jobs: Sequence[Job]) -> list[list[Job]]:
        """Prefills the jobs, and has every member draw its next token."""
        variables, rows, branches = self._policies[policy], self._shapes.rows, {}
        hidden = self._prefill(variables, jobs)
        free = np.array([job.room > 0 for job in jobs])
        for kind in (~free, free):
            indices = np.flatnonzero(kind)
            for first in range(0, len(indices), rows):
                batch = indices[first : first + rows]
                drawing = [jobs[index] for index in batch]
                states = hidden[np.resize(batch, self._shapes.row_bucket(len(batch)))]
                uniforms = [job.uniforms() for job in drawing]
                tokens, logprobs = self._draw(variables, drawing, states, uniforms)
                _check_finite(logprobs, policy)
                start = 0
                for index, numbers in zip(batch, uniforms, strict=True):
                    own = slice(start, start + len(numbers))
                    branches[index] = jobs[index].split(
                        tokens[own].tolist(), logprobs[own].tolist()
                    )
                    start = own.stop
        return [branches[index] for index in range(len(jobs))]

    def _prefill(self, variables: Variables, jobs: Sequence[Job]) -> np.ndarray:
        """The hidden state [N, D] at each job's last token."""
        outputs, last_pages = self._table.outputs, []
        spans: dict[int, Span] = {}  # By their last page.
        for job in jobs:
            tokens = job.sequence
            last_pages.append(page := job.allocation.pages[self._shapes.pages_for(len(tokens)) - 1])
            if page not in outputs and page not in spans:
                start = min(self._table.fill(job.allocation, len(tokens)), len(tokens) - 1)
                spans[page] = Span(tokens, start, job.allocation.pages)
                self.usage.prefilled += len(tokens) - start

        calls = []
        for rows, finals in prefill_batches([*spans.values()], self._shapes, self._spec.backend):
            hidden, self._device.cache = programs.prefill(
                self._spec, variables, self._device.cache, rows
            )
            calls.append((hidden, finals))
            sharding.limit_queue(calls)
        ends = (np.asarray(each).reshape(-1, each.shape[-1])[finals] for each, finals in calls)
        outputs.update(zip(spans, itertools.chain.from_iterable(ends), strict=True))
        return np.array([outputs[page] for page in last_pages])

    def _draw(
        self, variables: Variables, jobs: list[Job], hidden: np.ndarray, by_job: list[list[float]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A token and its log-probability for each number `by_job`. The jobs are of one kind."""
        uniforms, sources = _draws_of(by_job, len(hidden))
        options = self._options_of(jobs, hidden.shape[:-1])
        if jobs[0].room > 0:
            writable = self._device.writable
            written = programs.draw_open(
                self._spec, variables, hidden, writable, uniforms, options, sources
            )
            return np.asarray(written.index), np.asarray(written.logprob)
        allowed = [job.draft.allowed for job in jobs]
        tokens = padded(allowed, (len(hidden), bucket(max(map(len, allowed)), 2)), -1)
        drawn = programs.draw_choice(
            self._spec, variables, hidden, tokens, uniforms, options, sources
        )
        indices, logprobs = map(np.array, drawn)
        for row, job in enumerate(jobs):
            if isinstance(choice := job.draft.segment, Choice) and choice.dictated:
                token = choice.dictated[len(job.draft.written)]
                indices[sources == row] = allowed[row].index(token)
        return tokens[sources, indices], logprobs[sources, indices]

    def _options_of(self, jobs: Sequence[Job], rows: tuple[int, ...]) -> SamplingOptions:
        """Our own, or if a job has others, arrays of the shape `rows`, whose first are `jobs`."""
        if all(job.options is self._options for job in jobs):
            return self._options
        temperature, top_k, top_p = zip(*(job.options for job in jobs), strict=True)

        def by_row(values: Sequence[Any], otherwise: int, dtype: Any) -> np.ndarray:
            return np.resize(np.array([each or otherwise for each in values], dtype), list(rows))

        options = SamplingOptions(by_row(temperature, 0, np.float32))
        if not any(top_k + top_p):
            return options
        return options._replace(
            top_k=by_row(top_k, 0, np.int32), top_p=by_row(top_p, 1, np.float32)
        )

    def _decode(self, policy: str, jobs: Sequence[Job]) -> list[list[Job]]:
        """Decodes a round with each job's first member, whom the others follow while they can."""
        shapes, spans = self._shapes, []
        budget = np.zeros(shapes.row_bucket(len(jobs)), np.int32)
        uniforms = np.zeros((shapes.round_tokens, len(budget)), np.float32)
        for index, job in enumerate(jobs):
            budget[index] = steps = min(shapes.round_tokens, job.room)
            uniforms[:steps, index] = [job.uniform(job.members[0], at) for at in range(steps)]
            sequence = job.sequence
            pages = job.allocation.pages[: shapes.pages_for(len(sequence) - 1 + steps)]
            spans.append(Span(sequence, len(sequence) - 1, pages))

        queries = decode_batch(spans, shapes, self._spec.backend)
        shape, device = queries.tokens.shape, self._device
        rows = programs.Decoding(queries, budget.reshape(shape), uniforms.reshape(-1, *shape))  # type: ignore[arg-type]
        drawn, device.cache = programs.decode(
            self._spec,
            self._for_decoding(policy),
            device.cache,
            rows,
            device.writable,
            self._options_of(jobs, shape),
        )
        parts = (drawn.index, drawn.logprob, drawn.low, drawn.high)
        columns = [np.asarray(part).reshape(uniforms.shape).T for part in parts]
        taken = columns[0] >= 0
        _check_finite(columns[1][taken], policy)
        counts = taken.sum(axis=1)
        self.usage.decoded += int(counts.sum())
        self.usage.decode_steps += int(counts.max())
        if self._waiting:
            self.usage.offered_slots += int(counts.max()) * len(budget)
            self.usage.used_slots += int(counts.sum())
        return [
            job.follow(*(column[row, : counts[row]].tolist() for column in columns))
            for row, job in enumerate(jobs)
        ]


def _draws_of(by_job: Sequence[list[float]], least: int) -> tuple[np.ndarray, np.ndarray]:
    """Each uniform number and its job's index, padded to one of a few lengths."""
    uniforms = list(itertools.chain.from_iterable(by_job))
    sources = np.repeat(np.arange(len(by_job)), [len(each) for each in by_job])
    size = coarse_bucket(len(uniforms), least)
    return np.resize(uniforms, size).astype(np.float32), np.resize(sources, size).astype(np.int32)


def _check_finite(logprobs: np.ndarray, policy: str) -> None:
    if np.isnan(logprobs).any():
        raise Diverged(
            f"The logits of '{policy}' are not finite, so it cannot play. Its weights hold an"
            " infinity or a NaN, or its arithmetic overflows."
        )


def _by_policy(jobs: Sequence[Job]) -> Iterator[tuple[str, list[Job]]]:
    """Sorting by pages puts each policy's jobs in depth-first order."""
    ordered = sorted(jobs, key=lambda job: (job.policy, job.allocation.pages))
    for policy, batch in itertools.groupby(ordered, key=lambda job: job.policy):
        yield policy, list(batch)
