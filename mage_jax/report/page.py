"""Fills the template, and writes the page without ever replacing someone else's file."""

import base64
import collections
import dataclasses
import gzip
import json
import logging
import os
import random
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import jinja2
from etils import epath
from plotly.offline import get_plotlyjs

from mage_jax.config.mixture import MAIN
from mage_jax.errors import UserError
from mage_jax.population.pool import fixed_part, parse_pool
from mage_jax.report import charts
from mage_jax.report.runs import (
    Estimate,
    JsonObject,
    RecordedRun,
    Variant,
    by_episode,
    differing_fields,
    group_seeds,
    read_runs,
    spell,
)
from mage_jax.rollout.records import MOST_EPISODES_SHOWN, reported_episodes
from mage_jax.scores.results import WHOLE_POOL
from mage_jax.workdir import storage

_SIGNATURE = "<!doctype html>\n<!-- Written by mage-jax report, which may replace it. -->\n"
_PAGE_ENDING = re.compile(r"(\.html?|\.\d+)?", re.IGNORECASE)  # That of `rate_0.5` names no kind.
_LAST_EPISODE = {"success": "", "pass_at_k": "", "gain": "gain_stderr"}
MOST_BYTES = 30 * 10**6  # Of compressed text, which keeps the page quick to open.
_CHUNK_BYTES = 2**19
_GROUP = re.compile(rb'"group": *(\d+)')


def write_report(workdirs: Sequence[str | os.PathLike], to: str | None = None) -> epath.Path:
    """Without `to`, report.html goes in a single local run's folder, or else the current one."""
    runs = read_runs(workdirs)
    if to is None:
        root = runs[0].workdir.root
        to = str(
            root / "report.html"
            if len(runs) == 1 and not storage.is_bucket(root)
            else "report.html"
        )
    path = storage.resolve(to)
    if path.exists() and not _is_report(path):
        raise UserError(f"{path} exists and is not an earlier report. Give another --to=FILE.")
    if not _PAGE_ENDING.fullmatch(path.suffix):
        raise UserError(
            f"A report is an HTML page, not a {path.suffix} file. Give --to a name that ends in"
            " .html. A run's numbers are in its metrics.jsonl and evaluations.jsonl."
        )
    page = _render(runs)
    try:
        storage.write(path, page.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}. Give another --to=FILE.") from error
    return path


def _is_report(path: epath.Path) -> bool:
    if path.is_dir() or path.stat().length < len(_SIGNATURE):
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()


def _render(runs: Sequence[RecordedRun]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"spell": spell, "colour": charts.colour, "plain": dataclasses.asdict}
    environment.filters["field"] = lambda run, name: run.fields[name]
    variants = group_seeds(runs)
    health, always_zero = charts.health(variants)
    return _SIGNATURE + environment.from_string(_asset("report.html")).render(
        runs=runs,
        variants=variants,
        differing=differing_fields(runs),
        adaptation=charts.adaptation(variants),
        training=charts.training(variants),
        health=health,
        always_zero=always_zero,
        opponents=[table for variant in variants for table in opponent_tables(variant)],
        archive=pack_transcripts(runs),
        plotly=get_plotlyjs(),
        asset=_asset,
    )


def _asset(name: str) -> str:
    return resources.files("mage_jax.report").joinpath(name).read_text(encoding="utf-8")


@dataclasses.dataclass(frozen=True)
class OpponentRow:
    """`share` of the training pool is None for a held-out opponent; `last` is the last episode."""

    name: str
    share: float | None
    scores: dict[int, Estimate]
    last: dict[str, Estimate]


@dataclasses.dataclass(frozen=True)
class OpponentTable:
    """The first row is the whole pool. `scale` is the score that gets the strongest colour.

    Attributes:
      game: The label in `game.mixture`, or empty for the main game.
    """

    variant: Variant
    steps: list[int]
    seeds: int
    episodes: list[int]
    rows: list[OpponentRow]
    scale: float
    game: str


def opponent_tables(variant: Variant) -> list[OpponentTable]:
    """A table for each game that has been evaluated."""
    by_game = collections.defaultdict(list)
    for latest in variant.latest_evaluations():
        for game, evaluation in {MAIN: latest, **latest.get("games", {})}.items():
            by_game[game].append(evaluation | {"step": latest["step"]})
    return [_table(variant, game, evaluations) for game, evaluations in by_game.items()]


def _table(variant: Variant, game: str, evaluations: list[JsonObject]) -> OpponentTable:
    field = f"game.mixture.{game}.opponents" if game else "population.opponents"
    pool = fixed_part(parse_pool(variant.runs[0].fields.get(field) or ("random",)))
    shares = {WHOLE_POOL: 1.0} | {opponent.name: share for opponent, share in pool.items()}
    played = [row for evaluation in evaluations for row in evaluation["rows"]]
    episodes = reported_episodes(max(row["episode"] for row in played), MOST_EPISODES_SHOWN)
    rows = []
    for name in dict.fromkeys(row["opponent"] for row in played):
        last = {
            column: found
            for column, error in _LAST_EPISODE.items()
            if (found := by_episode(evaluations, name, column, error).get(episodes[-1]))
        }
        scores = by_episode(evaluations, name, "score", "stderr")
        rows.append(OpponentRow(name, shares.get(name), scores, last))
    scale = max(abs(score.mean) for row in rows for score in row.scores.values())
    steps = sorted({evaluation["step"] for evaluation in evaluations})
    return OpponentTable(variant, steps, len(evaluations), episodes, rows, scale, game)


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
