"""Counts the sorts of note that runs of `kuhn_reflect` sampled, at their first and last step.

python -m benchmarks.notes runs/reflect_*
"""

import argparse
import collections
import json
from pathlib import Path

# How each sort of `Kuhn.notes` starts.
_SORTS = {"They ": "opponent", "I held ": "card", "I moved ": "seat", "We ": "ante"}
_TRUE_OF = {
    "They pass.": ("They checked.", "They folded."),
    "They bet.": ("They bet.", "They called."),
}


def sort_of(note: str, prompt: str) -> str:
    """The sort of `note`. One about the opponent counts only if it gives their first move."""
    sort = next((sort for start, sort in _SORTS.items() if note.startswith(start)), "other")
    first_move = next(line for line in prompt.splitlines() if line in _TRUE_OF)
    return "other" if sort == "opponent" and note not in _TRUE_OF[first_move] else sort


def shares(transcripts: Path) -> dict[str, float]:
    """The share of each sort among the notes in one file of transcripts."""
    counts: collections.Counter[str] = collections.Counter()
    for line in transcripts.read_text().splitlines():
        meta = json.loads(line)
        reflection = next(turn for turn in meta["turns"] if turn["kind"] == "reflect")
        counts[sort_of(meta["notes"][0], reflection["prompt"])] += 1
    return {sort: counts[sort] / counts.total() for sort in [*_SORTS.values(), "other"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdirs", type=Path, nargs="+")
    for workdir in parser.parse_args().workdirs:
        files = sorted(workdir.glob("transcripts/*.jsonl"))
        for path in (files[0], files[-1]):
            found = ", ".join(f"{sort} {share:.0%}" for sort, share in shares(path).items())
            print(f"{workdir.name}, {path.stem}: {found}")


if __name__ == "__main__":
    main()
