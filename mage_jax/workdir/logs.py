"""Files with one JSON object a line, each for a step: metrics, evaluations and transcripts."""

import json
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from mage_jax.credit import Credit
from mage_jax.rollout.contestants import lineup_name
from mage_jax.rollout.records import MetaEpisode
from mage_jax.tokens.codec import Codec
from mage_jax.workdir import storage


def to_line(row: Mapping[str, Any]) -> str:
    """The row as a line of valid JSON."""
    return json.dumps(finite(row)) + "\n"


def finite(value: Any) -> Any:
    """`value` with None for every number in it that is not finite, since JSON has no NaN."""
    if isinstance(value, Mapping):
        return {name: finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_rows(path: epath.Path) -> list[dict[str, Any]]:
    """Skips a line that a kill or a full disk left half written."""
    rows = []
    for number, line in enumerate(storage.read(path).splitlines(), start=1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            logging.getLogger(__name__).warning("Skipping the broken line %d of %s.", number, path)
    return rows


def rewind(path: epath.Path, step: int) -> list[dict[str, Any]]:
    """Drops the rows after `step`, which a resumed run writes again, and returns the others."""
    rows = [row for row in read_rows(path) if row["step"] <= step]
    if path.exists():
        storage.write(path, "".join(map(to_line, rows)))
    return rows


def transcript_name(step: int, host: int) -> str:
    return f"step_{step:06d}_host_{host:03d}.jsonl"


def rewind_transcripts(folder: epath.Path, step: int) -> None:
    for path in folder.glob("*.jsonl"):
        if (ours := re.fullmatch(r"step_(\d+)_host_\d+", path.stem)) and int(ours[1]) > step:
            path.unlink()


def transcript_line(
    meta: MetaEpisode, codec: Codec, step: int | None = None, credit: Credit | None = None
) -> str:
    """A meta-episode as a line of JSON. One from an evaluation has no step and no credit."""
    turns: list[dict[str, Any]] = [
        {
            "episode": turn.episode,
            "kind": turn.kind,
            "anchor": turn.anchor,
            "messages": [message.to_json() for message in turn.conversation.messages],
            **(
                {"tools": list(map(json.loads, tools))}
                if (tools := turn.conversation.tools)
                else {}
            ),
            "prompt": prompt,
            "response": response,
            "reward": turn.reward,
            "penalty": turn.penalty,
            "invalid": turn.invalid,
            "refusal": turn.refusal,
            "cut_off": turn.cut_off,
            "memory": turn.memory,
            "by_agent": turn.by_agent,
        }
        for turn in meta.turns
        for prompt, response in [turn.texts(codec)]
    ]
    if credit:
        for turn, value, advantage in zip(turns, credit.returns, credit.advantages, strict=True):
            turn |= {"return": float(value), "advantage": float(advantage)}
    matchup = meta.matchup
    return to_line(
        {
            "step": step,
            "group": matchup.group,
            "game": matchup.game,
            "opponent": matchup.opponents_name,
            "switches": {each.first + 1: lineup_name(each.opponents) for each in matchup.switches},
            "seat": matchup.seat,
            "scores": [outcome.score for outcome in meta.outcomes],
            "successes": [outcome.success for outcome in meta.outcomes],
            **_own_outcomes(meta),
            "notes": meta.notes,
            "turns": turns,
        }
    )


def _own_outcomes(meta: MetaEpisode) -> dict[str, list[Any]]:
    """What only some games have, for each episode."""
    lists: dict[str, list[Any]] = {
        "rows": [each.row for each in meta.row_outcomes],
        "unfinished": [not each.finished for each in meta.row_outcomes],
        "feedback": [each.feedback for each in meta.outcomes],
        "metrics": [each.metrics for each in meta.outcomes],
    }
    return {name: values for name, values in lists.items() if any(values)}
