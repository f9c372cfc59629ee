"""Packs transcripts into compressed chunks, which the page opens one at a time, and an index."""

import base64
import collections
import dataclasses
import gzip
import json
import logging
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from mage_jax.report.runs import RecordedRun

MOST_BYTES = 30 * 10**6  # Of compressed text, which keeps the page quick to open.
_CHUNK_BYTES = 2**19
_GROUP = re.compile(rb'"group": *(\d+)')


@dataclasses.dataclass(frozen=True)
class Archive:
    """`kept` of the `total` meta-episodes, as gzip in base64.

    Attributes:
      index: A JSON list of [run, step, group, opponent, seat, scores, successes, chunk, line].
      chunks: Each has one meta-episode a line.
    """

    index: str
    chunks: list[str]
    kept: int
    total: int


def pack_transcripts(runs: Sequence[RecordedRun]) -> Archive:
    """Each file gets its share of `MOST_BYTES`. Where that runs out, whole groups are left out."""
    files = [
        (number, path, path.stat().length)
        for number, run in enumerate(runs)
        for path in sorted(run.workdir.transcripts.glob("*.jsonl"))
    ]
    share = MOST_BYTES / max(1, sum(size for _, _, size in files))
    index: list[list[Any]] = []
    chunks: list[str] = []
    allowance, total = 0.0, 0
    for number, path, size in files:
        allowance += share * size
        lines = [line for line in path.read_bytes().split(b"\n") if line]
        total += len(lines)
        for batch in _batches(lines):
            if allowance <= 0:
                break
            whole = list(_checked(batch, path))
            total -= len(batch) - len(whole)
            index += ([number, *head, len(chunks), at] for at, (head, _) in enumerate(whole))
            chunks.append(_pack(b"\n".join(line for _, line in whole)))
            allowance -= len(chunks[-1])
    index.sort(key=lambda entry: (entry[0], -entry[1], entry[2]))
    return Archive(_pack(json.dumps(index).encode()), chunks, len(index), total)


def _batches(lines: Sequence[bytes]) -> Iterator[list[bytes]]:
    """Whole groups, shuffled: a file is in order of opponent, so its start is no fair sample."""
    groups = collections.defaultdict(list)
    for line in lines:
        found = _GROUP.search(line)
        groups[found and found[1]].append(line)
    batch: list[bytes] = []
    for group in random.Random(sum(map(len, lines))).sample(list(groups.values()), len(groups)):
        batch += group
        if sum(map(len, batch)) >= _CHUNK_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def _checked(lines: Sequence[bytes], path: epath.Path) -> Iterator[tuple[list[Any], bytes]]:
    """Each sound line, in JSON that a browser reads, after its entry for the index."""
    for line in lines:
        try:
            meta = json.loads(line, parse_constant=lambda _: None)
            keys = ("step", "group", "opponent", "seat", "scores", "successes")
            if game := meta.get("game"):  # The reader filters by opponent, and so by game too.
                meta["opponent"] = f"{game}: {meta['opponent']}"
            head = [meta[key] for key in keys]
        except (ValueError, KeyError, TypeError, AttributeError):
            logging.getLogger(__name__).warning("Skipping a broken line of %s.", path)
            continue
        yield head, json.dumps(meta).encode() if b"NaN" in line or b"Infinity" in line else line


def _pack(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, compresslevel=6, mtime=0)).decode()
