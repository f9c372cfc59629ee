"""Packs turns into rows of prefix trees."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mage_jax.forest import Forest, bucket
from mage_jax.learning.batch import Batch, Targets
from mage_jax.rollout.records import Turn
from mage_jax.tokens.requests import Tokens, allowed_tokens


@dataclasses.dataclass(frozen=True)
class Example:
    """A turn that has something to learn from.

    Attributes:
      sampled: The places in the response where the model had a choice.
      context: The prompt and the response up to the last of those, which is all that is computed.
    """

    turn: Turn
    advantage: float
    sampled: Sequence[int]
    context: Tokens


@dataclasses.dataclass(frozen=True)
class RowShape:
    """A micro-batch has `rows` rows of `tokens` nodes, whose targets go in chunks of `chunk`.

    Attributes:
      shorter: Other lengths that a mini-batch's rows may have, if that saves padding.
    """

    rows: int
    tokens: int
    chunk: int
    shorter: tuple[int, ...] = ()

    def target_bucket(self, targets: int) -> int:
        """The padded number of a row's targets. Unused chunks cost nothing, so it is coarse."""
        return _coarse_bucket(targets, -(-self.tokens // self.chunk) * self.chunk)


@dataclasses.dataclass(frozen=True)
class Counts:
    """The tokens of a packed mini-batch.

    Attributes:
      separate: What its turns would hold as sequences of their own.
      packed: The nodes that remain after sharing.
      padded: Those and the padding, which is what the decoder computes.
      open: Targets that need logits over the whole vocabulary.
    """

    separate: int
    packed: int
    padded: int
    open: int


def microbatch_bucket(microbatches: int) -> int:
    return _coarse_bucket(microbatches, 8)


def _coarse_bucket(size: int, least: int) -> int:
    return least if size <= least else _coarse_bucket(size, 8 * least)


def make_example(turn: Turn, advantage: float) -> Example | None:
    """The example for `turn`, or None if every token of its response was forced."""
    choices, tokens = turn.request.choices, turn.response.tokens
    sampled: Sequence[int] = range(len(tokens))
    if choices:
        sampled = [at for at in sampled if len(allowed_tokens(choices, tokens[:at])) > 1]
    if not sampled:
        return None
    return Example(turn, advantage, sampled, turn.request.prompt + tokens[: sampled[-1]])


@dataclasses.dataclass
class PackedRow:
    """A forest of prefixes, and the sampled tokens that its nodes predict."""

    forest: Forest = dataclasses.field(default_factory=Forest)
    examples: list[Example] = dataclasses.field(default_factory=list)
    # (node, token, advantage, log-probability), and for a choice the allowed tokens as well.
    open_targets: list[tuple] = dataclasses.field(default_factory=list)
    choice_targets: list[tuple] = dataclasses.field(default_factory=list)

    def add(self, example: Example) -> None:
        request, response = example.turn.request, example.turn.response
        self.examples.append(example)
        path = self.forest.add(example.context)
        for at in example.sampled:
            node, token = path[len(request.prompt) + at - 1], response.tokens[at]
            scores = (example.advantage, response.logprobs[at])
            if request.choices:
                allowed = allowed_tokens(request.choices, response.tokens[:at])
                self.choice_targets.append((node, allowed.index(token), *scores, allowed))
            else:
                self.open_targets.append((node, token, *scores))


def fill_rows(examples: Sequence[Example], tokens: int) -> list[PackedRow]:
    """Packs `examples` into rows of at most `tokens` nodes, each prefix once in a row.

    A tree that does not fit goes on in the next row, which repeats the prefix.
    """
    rows: list[PackedRow] = []
    for example in sorted(examples, key=lambda example: example.context):
        if not rows or len(rows[-1].forest) + rows[-1].forest.growth(example.context) > tokens:
            rows.append(PackedRow())
        rows[-1].add(example)
    return rows


def pack(examples: Sequence[Example], shape: RowShape) -> tuple[Batch, Counts]:
    """Lays `examples` out as one mini-batch of NumPy arrays, and counts its tokens."""
    shape, rows = _tightest(examples, shape)
    microbatches = math.ceil(len(rows) / shape.rows)
    leading = (microbatch_bucket(microbatches), shape.rows)
    nodes = np.zeros((3, math.prod(leading), shape.tokens), np.int32)
    nodes[2] = np.arange(1, shape.tokens + 1)  # A padding node sees itself alone.
    for index, row in enumerate(rows):
        forest = row.forest
        nodes[:, index, : len(forest)] = forest.items, forest.depths, forest.ends()
    tokens, positions, ends = nodes.reshape(3, *leading, shape.tokens)
    kinds = ([row.open_targets for row in rows], [row.choice_targets for row in rows])
    targets = tuple(_stack_targets(kind, leading, shape) for kind in kinds if any(kind))
    counts = Counts(
        separate=sum(len(example.context) for example in examples),
        packed=sum(len(row.forest) for row in rows),
        padded=microbatches * shape.rows * shape.tokens,
        open=sum(map(len, kinds[0])),
    )
    return Batch(tokens, positions, ends, targets, np.array(microbatches, np.int32)), counts  # type: ignore[arg-type]


def _tightest(examples: Sequence[Example], shape: RowShape) -> tuple[RowShape, list[PackedRow]]:
    """The length of row with which the decoder computes the fewest tokens, and those rows."""
    longest = max(len(example.context) for example in examples)
    lengths = [shape.tokens, *(length for length in shape.shorter if length >= longest)]
    filled = {length: fill_rows(examples, length) for length in lengths}
    best = min(lengths, key=lambda length: length * math.ceil(len(filled[length]) / shape.rows))
    return dataclasses.replace(shape, tokens=best), filled[best]


def _stack_targets(
    rows: Sequence[list[tuple]], leading: tuple[int, int], shape: RowShape
) -> Targets:
    size = (*leading, shape.target_bucket(max(map(len, rows))))
    columns = list(zip(*itertools.chain.from_iterable(rows), strict=True))
    places = np.concatenate(
        [index * size[2] + np.arange(len(row)) for index, row in enumerate(rows)]
    )

    def spread(values: Any, dtype: type, fill: int = 0) -> Any:
        values = np.asarray(values, dtype)
        array = np.full((math.prod(size), *values.shape[1:]), fill, dtype)
        array[places] = values
        return array.reshape(*size, *values.shape[1:])

    allowed = None
    if len(columns) > 4:
        width = bucket(max(map(len, columns[4])), 2)
        allowed = spread([each + (-1,) * (width - len(each)) for each in columns[4]], np.int32, -1)
    logprob = spread(columns[3], np.float32)
    return Targets(
        node=spread(columns[0], np.int32),
        token=spread(columns[1], np.int32),
        weight=spread(np.ones(len(places)), np.float32),
        advantage=spread(columns[2], np.float32),
        sampler_logprob=logprob,
        old_logprob=logprob,
        allowed=allowed,
    )
