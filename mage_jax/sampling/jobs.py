"""Requests whose responses are equal so far. They are computed as one, until their draws differ."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from mage_jax import seeds
from mage_jax.sampling.pages import Allocation
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.drafts import Draft
from mage_jax.tokens.requests import Free, Request, Tokens

NO_PAGES = Allocation([], 0)
Member = tuple[int, seeds.Seed]  # A request's key and seed.


@dataclasses.dataclass
class Job:
    """One draft and the requests that share it. When it decodes, the first of them draws."""

    policy: str
    prompt: Tokens
    draft: Draft
    members: list[Member]
    allocation: Allocation = NO_PAGES

    @property
    def sequence(self) -> Tokens:
        return self.prompt + self.draft.response.tokens

    @property
    def room(self) -> int:
        """How many more tokens the current segment may take, if it is free."""
        segment = self.draft.segment
        return segment.limit - len(self.draft.response.tokens) if isinstance(segment, Free) else 0

    def uniform(self, member: Member, ahead: int = 0) -> float:
        """The number with which `member` draws the token that is so far `ahead` of the next."""
        _, seed = member
        return seeds.uniform(seed, len(self.draft.response.tokens) + ahead)

    def uniforms(self, greedy: bool) -> list[float]:
        """Each member's number for the next token. If it is `greedy`, one draw serves them all."""
        return [0.0] if greedy else [self.uniform(member) for member in self.members]

    def branch(
        self, members: list[Member], tokens: Sequence[int], logprobs: Sequence[float]
    ) -> "Job":
        """A job without pages, for the `members` who drew these tokens next."""
        draft = self.draft.extended(tokens, logprobs) if tokens else self.draft
        return Job(self.policy, self.prompt, draft, members)

    def split(self, tokens: Sequence[int], logprobs: Sequence[float]) -> list["Job"]:
        """A branch for each distinct token of those drawn with `uniforms`."""
        if len(set(tokens)) == 1:
            return [self.branch(self.members, tokens[:1], logprobs[-1:])]
        members = collections.defaultdict(list)
        for member, token in zip(self.members, tokens, strict=True):
            members[token].append(member)
        logprob = dict(zip(tokens, logprobs, strict=True))
        return [self.branch(each, [token], [logprob[token]]) for token, each in members.items()]

    def follow(
        self,
        tokens: Sequence[int],
        logprobs: Sequence[float],
        low: Sequence[float],
        high: Sequence[float],
    ) -> list["Job"]:
        """The branch that took the first member's `tokens`, and then those that left it on the way.

        A member stays for as long as its own uniform numbers lie from `low` up to `high`, where it
        would have drawn the same. It leaves before the first token that it would not have drawn.
        """
        first, *others = self.members
        staying = self.branch([first], tokens, logprobs)
        leaving: dict[int, list[Member]] = collections.defaultdict(list)
        places = range(len(staying.draft.response.drawn[-1].tokens))
        for member in others:
            differing = (at for at in places if not low[at] <= self.uniform(member, at) < high[at])
            at = next(differing, None)
            (staying.members if at is None else leaving[at]).append(member)
        left = (self.branch(each, tokens[:at], logprobs[:at]) for at, each in leaving.items())
        return [staying, *left]


def make_jobs(requests: Mapping[int, Request], codec: Codec, stop_tokens: Tokens) -> list[Job]:
    """One job for each set of requests that differ only in their seeds."""
    members = collections.defaultdict(list)
    for key, request in requests.items():
        asked = (request.policy, request.prompt, request.segments, request.begun)
        members[asked].append((key, request.seed))
    return [
        Job(policy, prompt, Draft.begin(segments, codec, stop_tokens, begun), each)
        for (policy, prompt, segments, begun), each in members.items()
    ]
