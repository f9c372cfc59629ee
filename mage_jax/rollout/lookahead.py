"""Starts later steps' groups in the rows that a step's last games leave free.

A step hands on no game in progress, only the responses that it drew. The next step starts those
meta-episodes again from their seeds, and answers each request that it has met before from that
record. A resumed run does exactly the same, so it cannot differ from one that was never stopped.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from mage_jax import seeds
from mage_jax.messages import ToolCall
from mage_jax.rollout.models import ChatRequest, ChatResponse, Pending, Playing, wait_for
from mage_jax.rollout.records import Matchup
from mage_jax.tokens.requests import Drawn, Request, Response

T = TypeVar("T")
Answer = Response | ChatResponse
Answers = Mapping[int, Answer]  # Of one meta-episode, by `digest`. The last may be unfinished.
HeadStart = Mapping[int, Answers]  # By the meta-episode's `member_seed`.


def digest(request: Request | ChatRequest) -> int:
    """Stands for `request`, whatever it has begun. A change of game or prompts changes it.

    Checkpoints hold these, so the text that is hashed is part of their format.
    """
    if isinstance(request, ChatRequest):
        *system, user = (message.text for message in request.conversation.messages)
        asked = f"model={request.model!r}, system={''.join(system)!r}, message={user!r}"
        return seeds.derive(f"ChatRequest({asked}, seed={request.seed})")
    asked = f"prompt={request.prompt}, policy={request.policy!r}, seed={int(request.seed)}"
    shift = getattr(request.seed, "shift", 0) or 0
    return seeds.derive(f"Request({asked}, segments={request.segments}, begun=None, shift={shift})")


async def replaying(playing: Playing[T], answers: Answers) -> T:
    """`playing`, which now asks only for what `answers` lacks."""
    answer: Any = None
    with contextlib.closing(playing):
        while True:
            try:
                request = playing.send(answer)
            except StopIteration as stop:
                return stop.value
            answer = None if isinstance(request, Pending) else answers.get(digest(request))
            if answer is None:
                answer = await wait_for(request)
            elif isinstance(request, Request) and len(answer.ends) < len(request.segments):
                answer = await wait_for(dataclasses.replace(request, begun=answer))


class Lookahead:
    """What one step may play of later steps, and what it has played of them.

    Args:
      later: The matchups of the later steps, in the order in which they are to start.
      earlier: What earlier steps drew for these and for the step's own matchups.
      rows: How many meta-episodes keep the sampler busy.
    """

    def __init__(
        self, later: Sequence[Matchup] = (), earlier: HeadStart | None = None, rows: int = 0
    ) -> None:
        self.earlier = earlier or {}
        self._rows = rows
        groups = itertools.groupby(later, key=lambda matchup: matchup.group_seed)
        self._groups = collections.deque(list(members) for _, members in groups)
        self._answers = {
            each.member_seed: dict(self.earlier.get(each.member_seed, {})) for each in later
        }
        self._seeds: dict[int, int] = {}  # Of the later meta-episodes that have started, by key.
        self._asked: dict[int, int] = {}  # The digests of their latest requests.

    def start(self, playing: int, first_key: int) -> dict[int, Matchup]:
        """The whole groups that start now, while so many meta-episodes are `playing`."""
        starting: list[Matchup] = []
        while self._groups and playing + len(starting) < self._rows:
            starting += self._groups.popleft()
        keyed = dict(enumerate(starting, first_key))
        self._seeds |= {key: matchup.member_seed for key, matchup in keyed.items()}
        return keyed

    def note_requests(self, requests: Mapping[int, Request | ChatRequest]) -> None:
        self._asked |= {key: digest(requests[key]) for key in requests.keys() & self._seeds.keys()}

    def note_answers(self, answers: Mapping[int, Answer]) -> None:
        """Records the answers to the latest requests, finished or not."""
        for key in sorted(answers.keys() & self._seeds.keys()):
            self._answers[self._seeds[key]][self._asked[key]] = answers[key]

    def head_start(self) -> HeadStart:
        """What the next step begins with, in which every token is one step staler."""
        return {
            seed: {request: _staler(answer) for request, answer in answers.items()}
            for seed, answers in self._answers.items()
            if answers
        }


def _staler(answer: Answer) -> Answer:
    if isinstance(answer, ChatResponse):
        return answer
    drawn = (dataclasses.replace(each, staleness=each.staleness + 1) for each in answer.drawn)
    return dataclasses.replace(answer, drawn=tuple(drawn))


def to_json(head_start: HeadStart) -> list[Any]:
    """`head_start` as a checkpoint stores it: [member seed, digest, answer] for each answer."""
    return [
        [seed, request, dataclasses.asdict(answer)]
        for seed, answers in head_start.items()
        for request, answer in answers.items()
    ]


def from_json(stored: Sequence[Any]) -> HeadStart:
    """The inverse of `to_json`."""
    head_start: dict[int, dict[int, Answer]] = collections.defaultdict(dict)
    for seed, request, fields in stored:
        if "text" in fields:
            calls = tuple(ToolCall(**each) for each in fields.get("calls", ()))
            head_start[seed][request] = ChatResponse(**fields | {"calls": calls})
        else:
            drawn = [Drawn(**_with_tuples(each)) for each in fields["drawn"]]
            head_start[seed][request] = Response(**_with_tuples(fields | {"drawn": drawn}))
    return dict(head_start)


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(each) if isinstance(each, list) else each for name, each in fields.items()}
